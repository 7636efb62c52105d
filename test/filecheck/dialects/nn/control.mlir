// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: xdsl-opt %s | xdsl-opt | filecheck %s

// Branches, loops, and a size that comes from data. Regions use the values around them.

func.func @main(%c: !nn.tensor<i1[]>, %x: !nn.tensor<f32[@n]>, %k: !nn.tensor<i64[]>) -> !nn.tensor<f32[@"count#1", @n]> {
  %picked = nn.if (%c) {
    %negated = nn.neg %x : f32[@n]
    nn.yield %negated
  } {
    nn.yield %x
  } loc("pick")
  %stopped, %final = nn.while (%c, %picked) {
  ^bb0(%go: !nn.tensor<i1[]>, %state: !nn.tensor<f32[@n]>):
    %again = nn.xor %go, %c : i1[]
    nn.yield %again, %state
  }
  nn.bind @"count#1" = %k loc("count")
  %last, %rows = nn.for [@"count#1"] (%final) {
  ^bb0(%step: !nn.tensor<i64[]>, %sum: !nn.tensor<f32[@n]>):
    %next = nn.add %sum, %x : f32[@n]
    nn.yield %next, %sum
  } loc("loop")
  func.return %rows : !nn.tensor<f32[@"count#1", @n]>
}

// CHECK:      func.func @main(%c: !nn.tensor<i1[]>, %x: !nn.tensor<f32[@n]>, %k: !nn.tensor<i64[]>) -> !nn.tensor<f32[@"count#1", @n]> {
// CHECK-NEXT:   %picked = nn.if (%c) {
// CHECK-NEXT:     %negated = nn.neg %x : f32[@n]
// CHECK-NEXT:     nn.yield %negated
// CHECK-NEXT:   } {
// CHECK-NEXT:     nn.yield %x
// CHECK-NEXT:   } loc("pick")
// CHECK-NEXT:   %stopped, %final = nn.while (%c, %picked) {
// CHECK-NEXT:   ^bb0(%go: !nn.tensor<i1[]>, %state: !nn.tensor<f32[@n]>):
// CHECK-NEXT:     %again = nn.xor %go, %c : i1[]
// CHECK-NEXT:     nn.yield %again, %state
// CHECK-NEXT:   }
// CHECK-NEXT:   nn.bind @"count#1" = %k loc("count")
// CHECK-NEXT:   %last, %rows = nn.for [@"count#1"] (%final) {
// CHECK-NEXT:   ^bb0(%step: !nn.tensor<i64[]>, %sum: !nn.tensor<f32[@n]>):
// CHECK-NEXT:     %next = nn.add %sum, %x : f32[@n]
// CHECK-NEXT:     nn.yield %next, %sum
// CHECK-NEXT:   } loc("loop")
// CHECK-NEXT:   func.return %rows : !nn.tensor<f32[@"count#1", @n]>
// CHECK-NEXT: }
