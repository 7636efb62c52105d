// RUN: nnopt %s --split-input-file --verify-diagnostics
// Each rule for the steps of a program refuses the op that breaks it.

loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{no kernel called @absent}}
  loop.call @absent(%x)
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
}
loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  %a = loop.alloc : f32[9]
  // expected-error@+1 {{do not match the arguments of @k}}
  loop.call @k(%a)
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
}
loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{each with its sources}}
  loop.call @k(%x) for [{op = 1}]
}

// -----

loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{cannot be seen as}}
  %a = loop.view %x : f32[9]
}

// -----

loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{cannot be seen as}}
  %a = loop.view %x : i32[8]
}

// -----

loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{cannot stand in a program}}
  %a = loop.literal 1.0 : f32
}

// -----

loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  %a = loop.alloc : f32[9]
  // expected-error@+1 {{does not fit in}}
  loop.copy %a, %x
}

// -----

loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  %a = loop.alloc : f32[8]
  // expected-error@+1 {{as an output of its own type}}
  loop.publish %x, %a
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
}
loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{operand 'condition'}}
  loop.while %x {
    loop.call @k(%x)
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
}
loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{operand 'counter'}}
  loop.repeat %x < 2 {
    loop.call @k(%x)
  }
}

// -----

loop.program @main() inputs [] outputs [] {
  // expected-error@+1 {{the value is not of the type f32[9]}}
  %a = "loop.constant"() <{value = #nn.blob<[1.0] : f32[1]>}> : () -> !loop.buffer<f32[9]>
}

// -----

// expected-error@+1 {{each argument needs a name}}
loop.program @main(%x: f32[8]) inputs [] outputs [] {
}
