// RUN: xdsl-opt %s --split-input-file -p 'nnopt-plan-memory{alignment=8 thorough=true}' | filecheck %s
// RUN: xdsl-opt %s --split-input-file -p 'nnopt-plan-memory{alignment=8 slots=true}' | filecheck %s --check-prefix=GPU

// A result takes the place of its operand if each iteration reads only what it then overwrites.
loop.kernel @copy(%x: f32[@n, 16], %out: f32[@n, 16]) {
  loop.for [i < @n parallel, j < 16] {
    %value = loop.load %x[i, j]
    loop.store %value, %out[i, j]
  }
}
loop.program @main(%x: f32[@n, 16], %out: f32[@n, 16]) inputs ["x"] outputs ["out"] {
  %a = loop.alloc : f32[@n, 16]
  loop.copy %x, %a
  %b = loop.alloc : f32[@n, 16]
  loop.call @copy(%a, %b)
  loop.copy %b, %out
}
// CHECK: %a = loop.alloc at 0 :
// CHECK: %b = loop.alloc at 0 :
// GPU: %a = loop.alloc at 0 :
// GPU: %b = loop.alloc at 64 * @n :

// -----

// The last tile moves back and reads some elements again, so it cannot run in place.
loop.kernel @tiles(%x: i64[10], %out: i64[10]) {
  loop.for [tile < 3 parallel, i < 4] {
    %value = loop.load %x[min(6, 4 * tile) + i]
    loop.store %value, %out[min(6, 4 * tile) + i]
  }
}
loop.program @main(%x: i64[10], %out: i64[10]) inputs ["x"] outputs ["out"] {
  %a = loop.alloc : i64[10]
  loop.copy %x, %a
  %b = loop.alloc : i64[10]
  loop.call @tiles(%a, %b)
  loop.copy %b, %out
}
// CHECK: %a = loop.alloc at 0 :
// CHECK: %b = loop.alloc at 80 :

// -----

// A window reaches one row back, so its result starts two rows before its operand.
loop.kernel @window(%x: i8[10, 8], %out: i8[10, 8]) {
  loop.for [c < 8, h < 10] {
    %largest = loop.reduce max [k < 3] : i8 {
      %value = loop.load %x[h + k - 1 ?, c] else 0
      loop.yield %value
    }
    loop.store %largest, %out[h, c]
  }
}
loop.program @main(%x: i8[10, 8], %out: i8[10, 8]) inputs ["x"] outputs ["out"] {
  %a = loop.alloc : i8[10, 8]
  loop.copy %x, %a
  %b = loop.alloc : i8[10, 8]
  loop.call @window(%a, %b)
  loop.copy %b, %out
}
// CHECK: %a = loop.alloc at 16 :
// CHECK: %b = loop.alloc at 0 :

// -----

// Buffers are packed at any offset: two small ones share the place of a large one.
loop.program @main(%x: f32[@n, 32], %y: f32[@n, 16]) inputs ["x"] outputs ["y"] {
  %large = loop.alloc : f32[@n, 32]
  loop.copy %x, %large
  %a = loop.alloc : f32[@n, 16]
  %b = loop.alloc : f32[@n, 16]
  loop.copy %a, %b
  loop.copy %b, %y
}
// CHECK: %large = loop.alloc at 0 :
// CHECK: %a = loop.alloc at 0 :
// CHECK: %b = loop.alloc at 64 * @n :
// GPU: %b = loop.alloc at 128 * @n :
