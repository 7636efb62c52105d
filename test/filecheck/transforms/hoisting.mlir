// RUN: xdsl-opt %s --split-input-file -p nnopt-canonicalize | filecheck %s

func.func @a_projection_leaves_its_loop(%x: !nn.tensor<f32[@n, 2, 3]>, %w: !nn.tensor<f32[3, 3]>) -> !nn.tensor<f32[@n, 2, 3]> {
  %last, %all = nn.for [@n] (%w) {
  ^bb0(%i: !nn.tensor<i64[]>, %state: !nn.tensor<f32[3, 3]>):
    %row = nn.gather %x, %i {axis = 0} : f32[2, 3]
    %product = nn.matmul %row, %w : f32[2, 3]
    %next = nn.tanh %state : f32[3, 3]
    nn.yield %next, %product
  }
  func.return %all : !nn.tensor<f32[@n, 2, 3]>
}
// CHECK-LABEL: @a_projection_leaves_its_loop(
// CHECK-NEXT:   %[[WHOLE:.*]] = nn.matmul %x, %w : f32[@n, 2, 3]
// CHECK-NEXT:   nn.for
// CHECK:          nn.gather %[[WHOLE]], %i
// CHECK-NOT:      nn.matmul

// -----

func.func @weights_that_change(%x: !nn.tensor<f32[@n, 2, 3]>, %w: !nn.tensor<f32[3, 3]>) -> !nn.tensor<f32[@n, 2, 3]> {
  %last, %all = nn.for [@n] (%w) {
  ^bb0(%i: !nn.tensor<i64[]>, %state: !nn.tensor<f32[3, 3]>):
    %row = nn.gather %x, %i {axis = 0} : f32[2, 3]
    %product = nn.matmul %row, %state : f32[2, 3]
    %next = nn.tanh %state : f32[3, 3]
    nn.yield %next, %product
  }
  func.return %all : !nn.tensor<f32[@n, 2, 3]>
}
// CHECK-LABEL: @weights_that_change(
// CHECK-NEXT:   nn.for
// CHECK:          nn.matmul %row,

// -----

func.func @rows_that_are_not_read(%x: !nn.tensor<f32[9, 2, 3]>, %w: !nn.tensor<f32[3, 3]>) -> !nn.tensor<f32[2, 2, 3]> {
  %last, %all = nn.for [2] (%w) {
  ^bb0(%i: !nn.tensor<i64[]>, %state: !nn.tensor<f32[3, 3]>):
    %row = nn.gather %x, %i {axis = 0} : f32[2, 3]
    %product = nn.matmul %row, %w : f32[2, 3]
    %next = nn.tanh %state : f32[3, 3]
    nn.yield %next, %product
  }
  func.return %all : !nn.tensor<f32[2, 2, 3]>
}
// CHECK-LABEL: @rows_that_are_not_read(
// CHECK-NEXT:   nn.for
// CHECK:          nn.matmul %row,

// -----

func.func @rows_enough_for_each_step(%x: !nn.tensor<f32[@n, 16, 3]>, %w: !nn.tensor<f32[3, 3]>) -> !nn.tensor<f32[@n, 16, 3]> {
  %last, %all = nn.for [@n] (%w) {
  ^bb0(%i: !nn.tensor<i64[]>, %state: !nn.tensor<f32[3, 3]>):
    %row = nn.gather %x, %i {axis = 0} : f32[16, 3]
    %product = nn.matmul %row, %w : f32[16, 3]
    %next = nn.tanh %state : f32[3, 3]
    nn.yield %next, %product
  }
  func.return %all : !nn.tensor<f32[@n, 16, 3]>
}
// CHECK-LABEL: @rows_enough_for_each_step(
// CHECK-NEXT:   nn.for
// CHECK:          nn.matmul %row,
