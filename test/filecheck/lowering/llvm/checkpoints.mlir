// RUN: xdsl-opt %s --split-input-file -p nnopt-nn-to-loop,nnopt-loop-to-llvm | filecheck %s

// Every iteration of a loop passes a checkpoint, however little it does.
func.func @main(%c: !nn.tensor<i1[]>) -> !nn.tensor<i1[]> {
  %stopped = nn.while (%c) {
  ^bb0(%go: !nn.tensor<i1[]>):
    nn.yield %go
  }
  func.return %stopped : !nn.tensor<i1[]>
}
// CHECK-LABEL: llvm.func internal @steps.
// CHECK:         llvm.call @run.checkpoint(
// CHECK-LABEL: llvm.func @nnopt_run(
// CHECK-LABEL: llvm.func internal @run.checkpoint(

// -----

// So does a kernel whose size is not known.
func.func @main(%x: !nn.tensor<f32[@n]>) -> !nn.tensor<f32[@n]> {
  %y = nn.neg %x : f32[@n]
  func.return %y : !nn.tensor<f32[@n]>
}
// CHECK-LABEL: llvm.func internal @steps.
// CHECK:         llvm.call @kernel.neg(
// CHECK:         llvm.call @run.checkpoint(
// CHECK-LABEL: llvm.func @nnopt_run(
// CHECK-LABEL: llvm.func internal @run.checkpoint(

// -----

// A small model with no loop has none.
func.func @main(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %y = nn.neg %x : f32[4]
  func.return %y : !nn.tensor<f32[4]>
}
// CHECK-LABEL: llvm.func @nnopt_run(
// CHECK-NOT:   run.checkpoint
