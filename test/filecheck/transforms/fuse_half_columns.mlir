// RUN: nnopt %s -p fuse --target x86-64-v3 | filecheck %s

func.func @main(%x: !nn.tensor<f32[@m, 64]>, %cache: !nn.tensor<f16[64, @n]>, %rows: !nn.tensor<f16[@m, 64]>, %w: !nn.tensor<f32[64, @n]>) -> (!nn.tensor<f32[@m, @n]>, !nn.tensor<f32[@m, @n]>) {
  // A vector of columns widens in one instruction, so no float32 copy is made.
  // CHECK: nn.fused
  // CHECK-NEXT: nn.cast %cache
  // CHECK-NEXT: nn.matmul
  %0 = nn.cast %cache {to = f32} : f32[64, @n]
  %1 = nn.matmul %x, %0 : f32[@m, @n]

  // The elements of a row are read one by one, so they are widened beforehand.
  // CHECK-NOT: nn.fused
  // CHECK: nn.cast %rows
  %2 = nn.cast %rows {to = f32} : f32[@m, 64]
  %3 = nn.matmul %2, %w : f32[@m, @n]
  func.return %1, %3 : !nn.tensor<f32[@m, @n]>, !nn.tensor<f32[@m, @n]>
}
