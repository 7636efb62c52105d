// RUN: xdsl-opt %s --split-input-file -p nnopt-fold,nnopt-canonicalize,nnopt-fuse | filecheck %s

// Ops fuse within a region. One outside does not move in, where it would run on every iteration.
func.func @fusion_stops_at_the_edge(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %before = nn.exp %x : f32[4]
  %last = nn.for [3] (%x) {
  ^bb0(%step: !nn.tensor<i64[]>, %v: !nn.tensor<f32[4]>):
    %sum = nn.add %v, %before : f32[4]
    %next = nn.tanh %sum : f32[4]
    nn.yield %next
  }
  %after = nn.neg %last : f32[4]
  func.return %after : !nn.tensor<f32[4]>
}
// CHECK-LABEL: @fusion_stops_at_the_edge(
// CHECK-NEXT:   %before = nn.exp %x
// CHECK-NEXT:   %last = nn.for [3] (%x) {
// CHECK-NEXT:   ^bb0(
// CHECK-NEXT:     %0 = nn.fused : f32[4] {
// CHECK-NEXT:       %sum = nn.add %v, %before
// CHECK-NEXT:       %next = nn.tanh %sum
// CHECK-NEXT:       nn.yield %next
// CHECK-NEXT:     }
// CHECK-NEXT:     nn.yield %0
// CHECK-NEXT:   }
// CHECK-NEXT:   %after = nn.neg %last

// -----

// A carried value is not its initial constant.
func.func @constants_fold_inside() -> !nn.tensor<f32[]> {
  %two = nn.constant [2.0] : f32[]
  %last = nn.for [3] (%two) {
  ^bb0(%step: !nn.tensor<i64[]>, %v: !nn.tensor<f32[]>):
    %four = nn.mul %two, %two : f32[]
    %next = nn.add %v, %four : f32[]
    nn.yield %next
  }
  func.return %last : !nn.tensor<f32[]>
}
// CHECK-LABEL: @constants_fold_inside(
// CHECK-NOT:    nn.mul
// CHECK:        [[FOUR:%\w+]] = nn.constant [4.0]
// CHECK-NOT:    nn.mul
// CHECK:        %next = nn.add %v, [[FOUR]]

// -----

// Equal ops are not shared where one of them may not have run.
func.func @branches_share_nothing(%c: !nn.tensor<i1[]>, %x: !nn.tensor<f32[4]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f32[4]>) {
  %r = nn.if (%c) {
    %a = nn.exp %x : f32[4]
    nn.yield %a
  } {
    %b = nn.exp %x : f32[4]
    nn.yield %b
  }
  %after = nn.exp %x : f32[4]
  func.return %r, %after : !nn.tensor<f32[4]>, !nn.tensor<f32[4]>
}
// CHECK-LABEL: @branches_share_nothing(
// CHECK:          nn.yield %a
// CHECK:          nn.yield %b
// CHECK:        func.return %r, %after

// -----

// Folding the scale into the weights would bring the product into the loop.
func.func @product_stays_outside(%x: !nn.tensor<f32[1, 2]>) -> !nn.tensor<f32[3, 1, 2]> {
  %w = nn.constant [1.0, 2.0, 3.0, 4.0] : f32[2, 2]
  %scale = nn.constant [2.0, 3.0] : f32[2]
  %product = nn.matmul %x, %w : f32[1, 2]
  %rows = nn.for [3] () {
  ^bb0(%step: !nn.tensor<i64[]>):
    %scaled = nn.mul %product, %scale : f32[1, 2]
    nn.yield %scaled
  }
  func.return %rows : !nn.tensor<f32[3, 1, 2]>
}
// CHECK-LABEL: @product_stays_outside(
// CHECK:        %product = nn.matmul
// CHECK:        nn.for
// CHECK-NOT:      nn.matmul
// CHECK:          %scaled = nn.mul %product

// -----

// An index that is out of range must fail only if its branch is taken.
func.func @a_fault_is_left_for_run_time(%c: !nn.tensor<i1[]>) -> !nn.tensor<f32[]> {
  %table = nn.constant [1.0, 2.0] : f32[2]
  %r = nn.if (%c) {
    %far = nn.constant [5] : i64[]
    %beyond = nn.gather %table, %far {axis = 0} : f32[]
    nn.yield %beyond
  } {
    %near = nn.constant [1] : i64[]
    %within = nn.gather %table, %near {axis = 0} : f32[]
    nn.yield %within
  }
  func.return %r : !nn.tensor<f32[]>
}
// CHECK-LABEL: @a_fault_is_left_for_run_time(
// CHECK:        nn.if
// CHECK:          %beyond = nn.gather
// CHECK-NOT:      nn.gather
// CHECK:        func.return
