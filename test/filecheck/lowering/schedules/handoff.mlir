// RUN: nnopt %s -p schedule --target x86-64-v4 --threads 2 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[8192]>, %row: !nn.tensor<f32[1, 64]>, %wide: !nn.tensor<f32[1, 512]>) -> (!nn.tensor<f32[8192]>, !nn.tensor<f32[8192]>, !nn.tensor<f32[1, 256]>, !nn.tensor<f32[1, 256]>) {
  %0 = nn.neg %x : f32[8192]
  %1 = nn.tanh %x : f32[8192]
  %w = nn.constant "w" : f32[64, 256]
  %2 = nn.matmul %row, %w : f32[1, 256]
  %v = nn.constant "v" : f32[512, 256]
  %3 = nn.matmul %wide, %v : f32[1, 256]
  func.return %0, %1, %2, %3 : !nn.tensor<f32[8192]>, !nn.tensor<f32[8192]>, !nn.tensor<f32[1, 256]>, !nn.tensor<f32[1, 256]>
}

// The threads share a loop by its cycles, and not by its count of elements.
// CHECK-LABEL: loop.kernel @neg(
// CHECK-NOT: parallel
// CHECK-LABEL: loop.kernel @tanh(
// CHECK: parallel(strip)

// The step of a small recurrent layer is over before another thread could help.
// CHECK-LABEL: loop.kernel @matmul(
// CHECK-NOT: parallel
// CHECK-LABEL: loop.kernel @matmul_v2(
// CHECK: parallel(panel)
