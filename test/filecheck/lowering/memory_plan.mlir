// RUN: xdsl-opt %s --split-input-file -p nnopt-plan-memory | filecheck %s

// A chain needs two places however long it is, and each is aligned.
loop.kernel @negate(%x: f32[20], %out: f32[20]) {
  loop.for [i < 20] {
    %value = loop.load %x[19 - i]
    %negated = loop.compute neg %value : f32
    loop.store %negated, %out[i]
  }
}
loop.program @main(%x: f32[20], %out: f32[20]) inputs ["x"] outputs ["out"] {
  %a = loop.alloc : f32[20]
  loop.call @negate(%x, %a)
  %b = loop.alloc : f32[20]
  loop.call @negate(%a, %b)
  %c = loop.alloc : f32[20]
  loop.call @negate(%b, %c)
  loop.call @negate(%c, %out)
}
// CHECK: %a = loop.alloc at 0 :
// CHECK: %b = loop.alloc at 128 :
// CHECK: %c = loop.alloc at 0 :

// -----

// A buffer lives as long as any view of it is used, and offsets may depend on symbols.
loop.kernel @negate(%x: f32[16 * @n], %out: f32[16 * @n]) {
  loop.for [i < 16 * @n] {
    %value = loop.load %x[16 * @n - 1 - i]
    %negated = loop.compute neg %value : f32
    loop.store %negated, %out[i]
  }
}
loop.program @main(%rows: f32[@n, 16], %out: f32[16 * @n]) inputs ["x"] outputs ["out"] {
  %x = loop.view %rows : f32[16 * @n]
  %a = loop.alloc : f32[@n, 16]
  %view = loop.view %a : f32[16 * @n]
  loop.call @negate(%x, %view)
  %b = loop.alloc : f32[16 * @n]
  loop.call @negate(%x, %b)
  %c = loop.alloc : f32[16 * @n]
  loop.call @negate(%b, %c)
  loop.call @negate(%view, %out)
}
// CHECK: %a = loop.alloc at 0 :
// CHECK: %b = loop.alloc at 64 * @n :
// CHECK: %c = loop.alloc at 128 * @n :

// -----

// The allocations of a kernel lie end to end in the scratch of a thread.
loop.kernel @scratch(%out: f32[4]) {
  %first = loop.alloc : i8[3]
  loop.for [i < 4] {
    %second = loop.alloc : f64[9]
    %third = loop.alloc : f32[]
  }
}
// CHECK: %first = loop.alloc at 0 :
// CHECK: %second = loop.alloc at 64 :
// CHECK: %third = loop.alloc at 192 :

// -----

// A buffer that a loop reads is needed again in the next iteration, so the body cannot reuse it.
loop.program @main(%x: f32[16], %out: f32[16]) inputs ["x"] outputs ["out"] {
  %outer = loop.alloc : f32[16]
  loop.copy %x, %outer
  %step = loop.alloc : i64[]
  loop.repeat %step < 3 {
    loop.copy %outer, %out
    %inner = loop.alloc : f32[16]
    loop.copy %out, %inner
    loop.copy %inner, %out
  }
}
// CHECK: %outer = loop.alloc at 0 :
// CHECK: %step = loop.alloc at 64 :
// CHECK: %inner = loop.alloc at 128 :

// -----

// A size from data has no place in the arena. Heap slots are shared as the arena's are.
loop.program @main(%k: i64[], %out: f32[@m]) inputs ["k"] outputs ["out"] {
  loop.bind %k as @m, "m cannot be a size"
  %a = loop.alloc : f32[@m]
  %b = loop.alloc : f32[@m]
  loop.copy %a, %b
  %c = loop.alloc : f32[@m]
  loop.copy %b, %c
  loop.publish %c, %out
}
// CHECK: %a = loop.alloc slot 0 :
// CHECK: %b = loop.alloc slot 1 :
// CHECK: %c = loop.alloc slot 0 :

// -----

// A size can be negative where its branch is not taken, but no offset may be.
loop.program @main(%x: f32[@n], %out: f32[@n]) inputs ["x"] outputs ["out"] {
  %a = loop.alloc : f32[16 * @n - 32]
  %b = loop.alloc : f32[16 * @n - 32]
  loop.copy %a, %b
}
// CHECK: %b = loop.alloc at {{.*}}max(0,
