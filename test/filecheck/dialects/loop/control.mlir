// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: xdsl-opt %s | xdsl-opt | filecheck %s

// The steps of a program other than calls.

loop.program @main(%c: i1[], %k: i64[], %x: f32[4], %y: f32[4], %out: f32[@m, 4]) inputs ["c", "k", "x"] outputs ["y", "out"] {
  loop.if %c {
    loop.copy %x, %y
  } {
  }
  %go = loop.alloc : i1[]
  %stop = loop.constant [false] : i1[]
  loop.copy %c, %go
  loop.while %go {
    loop.copy %stop, %go
  }
  loop.bind %k as @m, "m cannot be a size"
  %rows = loop.alloc slot 0 : f32[@m, 4]
  %step = loop.alloc : i64[]
  loop.repeat %step < @m {
    loop.copy %x, %rows, %step
  }
  loop.assign [@m = @m + 1]
  %longer = loop.resize %rows : f32[@m, 4]
  loop.publish %longer, %out
}

// CHECK:      loop.program @main(%c: i1[], %k: i64[], %x: f32[4], %y: f32[4], %out: f32[@m, 4]) inputs ["c", "k", "x"] outputs ["y", "out"] {
// CHECK-NEXT:   loop.if %c {
// CHECK-NEXT:     loop.copy %x, %y
// CHECK-NEXT:   } {
// CHECK-NEXT:   }
// CHECK-NEXT:   %go = loop.alloc : i1[]
// CHECK-NEXT:   %stop = loop.constant [false] : i1[]
// CHECK-NEXT:   loop.copy %c, %go
// CHECK-NEXT:   loop.while %go {
// CHECK-NEXT:     loop.copy %stop, %go
// CHECK-NEXT:   }
// CHECK-NEXT:   loop.bind %k as @m, "m cannot be a size"
// CHECK-NEXT:   %rows = loop.alloc slot 0 : f32[@m, 4]
// CHECK-NEXT:   %step = loop.alloc : i64[]
// CHECK-NEXT:   loop.repeat %step < @m {
// CHECK-NEXT:     loop.copy %x, %rows, %step
// CHECK-NEXT:   }
// CHECK-NEXT:   loop.assign [@m = @m + 1]
// CHECK-NEXT:   %longer = loop.resize %rows : f32[@m, 4]
// CHECK-NEXT:   loop.publish %longer, %out
// CHECK-NEXT: }
