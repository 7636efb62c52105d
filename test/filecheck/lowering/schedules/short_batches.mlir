// RUN: python %S/../../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -O2 --threads 2 --target x86-64-v3 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[@m, 512]>, %narrow: !nn.tensor<f32[@m, 8]>, %one: !nn.tensor<f32[1, 512]>, %wide: !nn.tensor<f32[512, 1024]>) -> (!nn.tensor<f32[@m, 64]>, !nn.tensor<f32[@m, 64]>, !nn.tensor<f32[1, 1024]>, !nn.tensor<f32[@m, 1024]>) {
  %w = nn.constant "w" : f32[512, 64]
  %0 = nn.matmul %x, %w : f32[@m, 64]
  %v = nn.constant "v" : f32[8, 64]
  %1 = nn.matmul %narrow, %v : f32[@m, 64]
  %2 = nn.matmul %one, %wide : f32[1, 1024]
  %3 = nn.matmul %x, %wide : f32[@m, 1024]
  func.return %0, %1, %2, %3 : !nn.tensor<f32[@m, 64]>, !nn.tensor<f32[@m, 64]>, !nn.tensor<f32[1, 1024]>, !nn.tensor<f32[@m, 1024]>
}

// From two rows on, a tile is filled by repeating the last row.
// CHECK-LABEL: loop.kernel @matmul(
// CHECK: clamp(m, {{[0-9]+}}, 2, tiles, row)
// CHECK-NOT: stripe

// A short sum would not hide the work on each row's addresses.
// CHECK-LABEL: loop.kernel @matmul_v2(
// CHECK: overlap(m,

// One row goes across a stripe of the matrix for a few steps at a time, and copies nothing.
// CHECK-LABEL: loop.kernel @matmul_v3(
// CHECK-NOT: cache(
// CHECK: chunk(chunk, stripe)

// Dynamic rows copy the panels, unless there turns out to be only one row.
// CHECK-LABEL: loop.kernel @matmul_v4(
// CHECK: few_rows(stripe, row)
// CHECK-SAME: chunk(chunk, tile_few)
// CHECK-SAME: cache(
