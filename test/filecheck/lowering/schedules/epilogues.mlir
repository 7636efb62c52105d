// RUN: nnopt %s --split-input-file -p fuse,schedule --target x86-64-v3 --threads 1 --emit loop | filecheck %s

// A long epilogue is not unrolled over the register tile.
func.func @main(%x: !nn.tensor<f32[48, 64]>, %w: !nn.tensor<f32[64, 48]>) -> !nn.tensor<f32[48, 48]> {
  %product = nn.matmul %x, %w : f32[48, 48]
  %y = nn.tanh %product : f32[48, 48]
  func.return %y : !nn.tensor<f32[48, 48]>
}
// CHECK-LABEL: loop.kernel @matmul_tanh
// CHECK-NEXT:    spill(

// -----

// A short one runs on the registers.
func.func @main(%x: !nn.tensor<f32[48, 64]>, %w: !nn.tensor<f32[64, 48]>) -> !nn.tensor<f32[48, 48]> {
  %product = nn.matmul %x, %w : f32[48, 48]
  %y = nn.relu %product : f32[48, 48]
  func.return %y : !nn.tensor<f32[48, 48]>
}
// CHECK-LABEL: loop.kernel @matmul_relu
// CHECK-NOT:     spill(
