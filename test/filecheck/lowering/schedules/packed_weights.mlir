// RUN: nnopt %s -O2 --threads 1 --target x86-64-v3 --emit loop | filecheck %s

func.func @main(%token: !nn.tensor<f32[1, 8]>, %text: !nn.tensor<f32[24, 8]>, %any: !nn.tensor<f32[@m, 8]>) -> (!nn.tensor<f32[1, 4]>, !nn.tensor<f32[24, 4]>, !nn.tensor<f32[@m, 4]>) {
  %codes = nn.constant [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 255] : ui8[4, 2, 2]
  %scales = nn.constant [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0] : f32[4, 2]
  %zero = nn.constant [8] : ui8[]
  %one = nn.packed_matmul %token, %codes, %scales, %zero {bits = 4} : f32[1, 4]
  %many = nn.packed_matmul %text, %codes, %scales, %zero {bits = 4} : f32[24, 4]
  %open = nn.packed_matmul %any, %codes, %scales, %zero {bits = 4} : f32[@m, 4]
  func.return %one, %many, %open : !nn.tensor<f32[1, 4]>, !nn.tensor<f32[24, 4]>, !nn.tensor<f32[@m, 4]>
}

// One row decodes the weights in registers.
// CHECK-LABEL: loop.kernel @packed_matmul(
// CHECK: pack(1, panel, group, byte, lane)
// CHECK-NOT: loop.alloc
// CHECK: loop.reduce add
// CHECK: loop.compute shr

// Many rows share one decoded panel.
// CHECK-LABEL: loop.kernel @packed_matmul_v2(
// CHECK: decode(1, panel, group, byte, field, lane)
// CHECK: loop.alloc : f32[2, 2, 2, 4]
// CHECK: loop.compute shr
// CHECK: loop.reduce add
// CHECK-NOT: loop.compute shr

// An open number of rows gets both, and chooses when it runs.
// CHECK-LABEL: loop.kernel @packed_matmul_v3(
// CHECK: decode_if_full(1, panel, row, group, byte, field, lane)
// CHECK: loop.for [panel_full < min({{[0-9]+}}, @{{.*}}) floordiv {{[0-9]+}}]
// CHECK: loop.alloc : f32[2, 2, 2, 4]
// CHECK: loop.for [row_few <
// CHECK: loop.reduce add
// CHECK: loop.compute shr
