// RUN: xdsl-opt %s --split-input-file -p nnopt-nn-to-loop,nnopt-loop-to-llvm | filecheck %s

// Kernels that differ only in their dynamic sizes are one function, which takes the size.
func.func @main(%x: !nn.tensor<f32[@n]>, %y: !nn.tensor<f32[@m]>) -> (!nn.tensor<f32[@n]>, !nn.tensor<f32[@m]>) {
  %a = nn.neg %x : f32[@n]
  %b = nn.neg %y : f32[@m]
  func.return %a, %b : !nn.tensor<f32[@n]>, !nn.tensor<f32[@m]>
}
// CHECK-LABEL: llvm.func internal @kernel.neg({{.*}}: i64) {
// CHECK-NOT:   @kernel.neg_
// CHECK:       llvm.call @kernel.neg(
// CHECK:       llvm.call @kernel.neg(

// -----

// A fixed size is part of a kernel.
func.func @main(%x: !nn.tensor<f32[@n, 3]>, %y: !nn.tensor<f32[@n, 5]>) -> (!nn.tensor<f32[@n, 3]>, !nn.tensor<f32[@n, 5]>) {
  %a = nn.neg %x : f32[@n, 3]
  %b = nn.neg %y : f32[@n, 5]
  func.return %a, %b : !nn.tensor<f32[@n, 3]>, !nn.tensor<f32[@n, 5]>
}
// CHECK-LABEL: llvm.func internal @kernel.neg(
// CHECK:       llvm.func internal @kernel.neg_v2(
