// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: xdsl-opt %s | xdsl-opt | filecheck %s
// RUN: nnopt %s -p fold | filecheck %s --check-prefix FOLDED
// RUN: nnopt %s -O3 --emit loop | filecheck %s --check-prefix LOOP

// A check stays although nothing reads it, with the branch around it, unless it always holds.

func.func @main(%c: !nn.tensor<i1[]>, %d: !nn.tensor<i1[]>, %x: !nn.tensor<f32[@n]>) -> !nn.tensor<f32[@n]> {
  nn.require [@n - 3] == 0, "three" loc("size")
  nn.if (%c) {
    nn.assert %d, "may fail" loc("guard")
    nn.yield
  } {
    nn.yield
  }
  %one = nn.constant [1.0] : f32[]
  %holds = nn.equal %one, %one : i1[]
  nn.if (%d) {
    nn.assert %holds, "never fails"
    nn.yield
  } {
    nn.yield
  }
  func.return %x : !nn.tensor<f32[@n]>
}

// CHECK:      nn.require [@n - 3] == 0, "three"
// CHECK-NEXT: nn.if (%c) {
// CHECK-NEXT:   nn.assert %d, "may fail"
// CHECK-NEXT:   nn.yield
// CHECK:        nn.assert %holds, "never fails"

// FOLDED:     nn.assert %d, "may fail"
// FOLDED-NOT: nn.if
// FOLDED-NOT: nn.assert

// LOOP:      loop.require [@n - 3] == 0, "node 'size' (nn.require): three"
// LOOP-NEXT: loop.if %c {
// LOOP-NEXT:   loop.if %d {
// LOOP:          loop.require [1] == 0, "node 'guard' (nn.assert): may fail"
