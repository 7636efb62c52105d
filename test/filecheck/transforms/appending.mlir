// RUN: nnopt %s --split-input-file -p canonicalize,fuse | filecheck %s

// The axis that grows becomes the outermost, and the reader takes the transpose in.
func.func @main(%x: !nn.tensor<f32[2, 1, 4]>) -> (!nn.tensor<f32[2, @n + 1, 4]>, !nn.tensor<f32[9, 2, 1, 4]>) {
  %all, %sums = nn.for [9] (%x) sizes [@n = 0 then @n + 1] {
  ^bb0(%step: !nn.tensor<i64[]>, %cache: !nn.tensor<f32[2, @n + 1, 4]>):
    %longer = nn.concat %cache, %x {axis = 1} : f32[2, @n + 2, 4]
    %sum = nn.reduce %longer {kind = sum, axes = [1]} : f32[2, 1, 4]
    nn.yield %longer, %sum
  }
  func.return %all, %sums : !nn.tensor<f32[2, @n + 1, 4]>, !nn.tensor<f32[9, 2, 1, 4]>
}
// CHECK:       func.func
// CHECK:      [[LONGER:%\w+]] = nn.fused : f32[@n + 2, 2, 4]
// CHECK:      nn.fused : f32[2, 1, 4] {
// CHECK-NEXT:   nn.transpose [[LONGER]] {order = [1, 0, 2]}
// CHECK:      nn.yield [[LONGER]],

// -----

// A tensor that grows at its start has to be copied anyway.
func.func @main(%x: !nn.tensor<f32[2, 1]>) -> !nn.tensor<f32[2, @n + 1]> {
  %all = nn.for [9] (%x) sizes [@n = 0 then @n + 1] {
  ^bb0(%step: !nn.tensor<i64[]>, %cache: !nn.tensor<f32[2, @n + 1]>):
    %longer = nn.concat %x, %cache {axis = 1} : f32[2, @n + 2]
    nn.yield %longer
  }
  func.return %all : !nn.tensor<f32[2, @n + 1]>
}
// CHECK:       func.func
// CHECK-NOT:   nn.transpose
// CHECK:       func.return

// -----

// A read of the old value is not fused into an op that comes after the update.
func.func @main(%x: !nn.tensor<f32[9]>, %u: !nn.tensor<f32[]>) -> (!nn.tensor<f32[9]>, !nn.tensor<f32[9]>) {
  %table, %seen = nn.for [9] (%x) {
  ^bb0(%step: !nn.tensor<i64[]>, %old: !nn.tensor<f32[9]>):
    %before = nn.gather %old, %step {axis = 0} : f32[]
    %new = nn.scatter %old, %step, %u : f32[9]
    %row = nn.neg %before : f32[]
    nn.yield %new, %row
  }
  func.return %table, %seen : !nn.tensor<f32[9]>, !nn.tensor<f32[9]>
}
// CHECK:       func.func
// CHECK:       nn.gather
// CHECK-NEXT:  nn.scatter
// CHECK-NEXT:  nn.neg
