// RUN: nnopt %s -O2 --threads 1 --target x86-64-v3 --emit loop | filecheck %s

func.func @main(%one: !nn.tensor<f32[1, 32]>, %any: !nn.tensor<f32[@m, 32]>, %many: !nn.tensor<f32[24, 32]>, %a: !nn.tensor<f32[48, 32]>, %b: !nn.tensor<f32[@n, 32]>, %c: !nn.tensor<f32[48, 32]>) -> (!nn.tensor<f32[1, 48]>, !nn.tensor<f32[@m, @n]>, !nn.tensor<f32[24, 48]>) {
  %0 = nn.transpose %a {order = [1, 0]} : f32[32, 48]
  %1 = nn.matmul %one, %0 : f32[1, 48]
  %2 = nn.transpose %b {order = [1, 0]} : f32[32, @n]
  %3 = nn.matmul %any, %2 : f32[@m, @n]
  %4 = nn.transpose %c {order = [1, 0]} : f32[32, 48]
  %5 = nn.matmul %many, %4 : f32[24, 48]
  func.return %1, %3, %5 : !nn.tensor<f32[1, 48]>, !nn.tensor<f32[@m, @n]>, !nn.tensor<f32[24, 48]>
}

// One query runs its vectors along each key, as the keys lie.
// CHECK-LABEL: loop.kernel @matmul(
// CHECK-NOT: loop.alloc
// CHECK: loop.reduce add [{{.*}} vector 8]

// A dynamic number of queries gets both versions.
// CHECK-LABEL: loop.kernel @matmul_v2(
// CHECK: few_rows(panel, row)
// CHECK: loop.for [panel_full < min({{[0-9]+}}, @{{.*}}) floordiv {{[0-9]+}}]
// CHECK: loop.alloc
// CHECK: loop.for [row_few <
// CHECK: loop.reduce add [{{.*}} vector 8]

// Many queries share a transposed panel of keys.
// CHECK-LABEL: loop.kernel @matmul_v3(
// CHECK-NOT: few_rows
// CHECK: loop.alloc
