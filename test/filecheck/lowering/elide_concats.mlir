// RUN: nnopt %s -p fuse,elide-concats --target x86-64-v3 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[@m, 4]>, %w: !nn.tensor<f32[4, 3]>, %v: !nn.tensor<f32[4, 5]>) -> (!nn.tensor<f32[@m, 8]>, !nn.tensor<f32[@m, 7]>, !nn.tensor<f32[@m, 3]>) {
  %0 = nn.matmul %x, %w : f32[@m, 3]
  %1 = nn.relu %0 : f32[@m, 3]
  %2 = nn.matmul %x, %v : f32[@m, 5]
  %both = nn.concat %1, %2 {axis = 1} : f32[@m, 8]

  %3 = nn.softmax %x {axis = 1} : f32[@m, 4]
  %4 = nn.matmul %3, %w : f32[@m, 3]
  %copied = nn.concat %x, %4 {axis = 1} : f32[@m, 7]
  %later = nn.neg %4 : f32[@m, 3]
  func.return %both, %copied, %later : !nn.tensor<f32[@m, 8]>, !nn.tensor<f32[@m, 7]>, !nn.tensor<f32[@m, 3]>
}

// Each product, with its epilogue, writes its own columns of the result.
// CHECK: loop.kernel @matmul_relu({{.*}}%out: f32[@m, 8])
// CHECK: loop.store %{{.*}}, %out[m, n]
// CHECK: loop.kernel @matmul({{.*}}%out: f32[@m, 8])
// CHECK: loop.store %{{.*}}, %out[m, n + 3]

// An input is copied, and so is a piece that is read after the concat.
// CHECK: loop.kernel @concat{{.*}}(%x: f32[@m, 4], %x_1: f32[@m, 3], %out: f32[@m, 7])
// CHECK: loop.program
// CHECK-COUNT-1: loop.call @concat
// CHECK-NOT: loop.call @concat
