// RUN: nnopt %s --split-input-file --verify-diagnostics
// The sizes that a loop carries must agree with the tensors that it carries.

func.func @main(%x: !nn.tensor<f32[2]>) {
  // expected-error@+1 {{the arguments must be}}
  %y = nn.for [3] (%x) sizes [@n = 1 then @n] {
  ^bb0(%step: !nn.tensor<i64[]>, %v: !nn.tensor<f32[@n]>):
    nn.yield %v
  }
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2]>) {
  // expected-error@+1 {{the carried values must be}}
  %y = nn.for [3] (%x) sizes [@n = 2 then @n + 1] {
  ^bb0(%step: !nn.tensor<i64[]>, %v: !nn.tensor<f32[@n]>):
    nn.yield %v
  }
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2]>) {
  // expected-error@+1 {{the rows that are stacked cannot change in size}}
  %y, %rows = nn.for [3] (%x) sizes [@n = 2 then @n] {
  ^bb0(%step: !nn.tensor<i64[]>, %v: !nn.tensor<f32[@n]>):
    nn.yield %v, %v
  }
  func.return
}

// -----

loop.program @main(%x: f32[4]) inputs ["x"] outputs [] {
  // expected-error@+1 {{only an allocation on the heap can be resized}}
  %longer = loop.resize %x : f32[5]
}
