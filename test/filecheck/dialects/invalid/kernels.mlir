// RUN: nnopt %s --split-input-file --verify-diagnostics
// Each rule for the ops in a kernel refuses the op that breaks it.

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{two axes of the kernel are called i}}
  loop.for [i < 2, i < 2] {
    loop.store %one, %x[0]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{no loop around this op has the axis i}}
  loop.store %one, %x[i]
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{no loop around this op has the axis j}}
  loop.for [i < j, j < 2] {
    loop.store %one, %x[0]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{varies within a register tile}}
  loop.for [i < 2 unroll, j < i] {
    loop.store %one, %x[0]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{must lead an outermost loop}}
  loop.for [i < 2, j < 2 parallel] {
    loop.store %one, %x[0]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  loop.for [i < 2 ordered] {
    // expected-error@+1 {{must lead an outermost loop}}
    loop.for [j < 2 parallel] {
      loop.store %one, %x[j]
    }
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %tile = loop.alloc in l1 at 16 : f32[8]
  loop.fetch [8] from %x[0], %tile[0] on 0
  // expected-error@+1 {{all threads share L1}}
  loop.for [i < 2 parallel] {
    %row = loop.alloc in l1 at 0 : f32[4]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{a power of two}}
  loop.for [i < 6 vector 3] {
    loop.store %one, %x[0]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{lies inside another}}
  loop.for [i < 4 vector 4, j < 4 vector 4] {
    loop.store %one, %x[0]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{too large}}
  loop.for [i < @n unroll] {
    loop.store %one, %x[0]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  loop.for [i < 2 unroll] {
    // expected-error@+1 {{cannot be allocated inside}}
    %a = loop.alloc : f32[]
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  // expected-error@+1 {{shared, registers or l1}}
  %a = loop.alloc in attic : f32[]
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{combines with one of}}
  %a = loop.reduce sub [k < 2] : f32 {
    loop.yield %one
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{yields the type of its result}}
  %a = loop.reduce add [k < 2] : i32 {
    loop.yield %one
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{does not store}}
  %a = loop.reduce add [k < 2] : f32 {
    loop.store %one, %x[0]
    loop.yield %one
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{plain, unroll or vector}}
  %a = loop.reduce add [k < 2 ordered] : f32 {
    loop.yield %one
  }
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{no primitive called cbrt}}
  %a = loop.compute cbrt %one : f32
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{takes 2 operands}}
  %a = loop.compute add %one : f32
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{the result is i1, not f32}}
  %a = loop.compute lt %one, %one : f32
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{must keep the number of bits}}
  %a = loop.compute bitcast %one : i64
}

// -----

loop.kernel @k(%x: f32[8]) {
  // expected-error@+1 {{1.5 is not a value of i32}}
  %a = loop.literal 1.5 : i32
}

// -----

loop.kernel @k(%x: f32[8]) {
  // expected-error@+1 {{needs 1 indices}}
  %a = loop.load %x[0, 0]
}

// -----

loop.kernel @k(%x: f32[8]) {
  // expected-error@+1 {{an else value exactly when}}
  %a = loop.load %x[0 ?]
}

// -----

loop.kernel @k(%x: f32[8]) {
  // expected-error@+1 {{an else value exactly when}}
  %a = loop.load %x[0] else 0.0
}

// -----

loop.kernel @k(%x: f32[8]) {
  %id = loop.index [3]
  // expected-error@+1 {{must pass a loop.check}}
  %a = loop.load %x[%id]
}

// -----

loop.kernel @k(%x: f32[8]) {
  %id = loop.index [3]
  %c = loop.check %id < 9
  // expected-error@+1 {{must pass a loop.check}}
  %a = loop.load %x[%c]
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{expected a buffer}}
  %a = loop.load %one[0]
}

// -----

loop.kernel @k(%x: f32[8]) {
  %one = loop.literal 1.0 : f32
  // expected-error@+1 {{a store stays inside its buffer}}
  loop.store %one, %x[0 ?]
}

// -----

loop.kernel @k(%x: f32[8]) {
  %id = loop.index [3]
  // expected-error@+1 {{are not i64}}
  loop.store %id, %x[0]
}

// -----

loop.kernel @k(%x: f32[8]) {
  // expected-error@+1 {{cannot stand in a kernel}}
  loop.require [1] == 0, "never"
}

// -----

loop.kernel @k(%x: f32[8]) {
  loop.for [i < 2] {
    %a = loop.load %x[i]
  }
  // expected-error@+1 {{defined}}
  loop.store %a, %x[0]
}

// -----

loop.kernel @k(%x: f32[8]) {
  // expected-error@+1 {{300 is not a value of i8}}
  %a = "loop.literal"() <{value = #nn.number<300>}> : () -> i8
}
