// RUN: nnopt %s -p fuse,schedule --target x86-64-v3 --threads 4 --emit loop | filecheck %s

func.func @main(%image: !nn.tensor<f32[32, 64, 64]>, %signal: !nn.tensor<f32[2, 4096]>, %wide: !nn.tensor<f32[128, 1024]>) -> (!nn.tensor<f32[32, 66, 68]>, !nn.tensor<f32[2, 4100]>, !nn.tensor<f32[128, 2048]>) {
  %a = nn.extend %image {pads = [0, 1, 1, 0, 1, 3], border = reflect} : f32[32, 66, 68]
  %b = nn.extend %signal {pads = [0, 2, 0, 2], border = edge} : f32[2, 4100]
  %c = nn.concat %wide, %wide {axis = 1} : f32[128, 2048]
  func.return %a, %b, %c : !nn.tensor<f32[32, 66, 68]>, !nn.tensor<f32[2, 4100]>, !nn.tensor<f32[128, 2048]>
}

// The borders are written with the rest of their row, one element at a time.
// CHECK-LABEL: loop.kernel @extend(
// CHECK-NEXT:    schedule [join(i1), unroll({{[a-z0-9_]+}}), unroll({{[a-z0-9_]+}}), parallel(i0
// CHECK-SAME:    vectorize(

// Two rows are too few to share among the threads, and long pieces gain nothing.
// CHECK-LABEL: loop.kernel @extend_v2(
// CHECK-NOT:     join(
// CHECK-LABEL: loop.kernel @concat(
// CHECK-NOT:     join(
// CHECK-LABEL: loop.program
