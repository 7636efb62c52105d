// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: xdsl-opt %s | xdsl-opt | filecheck %s

// Every op of the dialect, and every kind of axis.

loop.kernel @every_op(%x: f32[@n, 8], %ids: i64[4], %out: f32[@n, 8])
    scheduled [parallel(i), vectorize(j, 4)]
    schedule [split(t, 2, outer, inner)] {
  %half = loop.literal -0.5 : f32
  loop.for [i < @n parallel, t < 1, u < 2 unroll, j < min(4, @n + 1) vector 4] {
    %id = loop.load %ids[j]
    %column = loop.check %id < 8
    %picked = loop.load %x[i, %column]
    %top = loop.reduce max [k < 3, l < 2 unroll] : f32 {
      loop.prefetch %x at [8 * i + 64]
      %near = loop.load %x[i + k - 1 ?, (3 * j + l) mod 8] else -inf
      loop.yield %near
    }
    %number = loop.index [i floordiv 2]
    %real = loop.compute cast %number : f32
    %below = loop.compute lt %top, %real : i1
    %chosen = loop.compute select %below, %picked, %half : f32
    loop.store %chosen, %out[i, 4 * u + j]
  }
  loop.for [b < 2 block, o < 2 ordered, h < 32 thread] {
    %tile = loop.alloc in shared at 64 : ui8[32]
    %own = loop.alloc in registers : f64[]
  }
}
loop.program @main(%x: f32[@n, 8], %out: f32[8 * @n]) inputs ["x"] outputs ["out"] {
  loop.require [@n mod 2] == 0, "n must be even"
  %ids = loop.constant [0, -1, 2, 7] : i64[4]
  %middle = loop.alloc at 128 * @n : f32[@n, 8]
  loop.call @every_op(%x, %ids, %middle)
      for [{op = "conv", sources = ["a", "b"], strides = [2, 2], channels_last = true, epsilon = 1.0e-05}]
  %view = loop.view %out : f32[@n, 8] loc("flatten")
  loop.call @every_op(%middle, %ids, %view)
}

// CHECK:      loop.kernel @every_op(%x: f32[@n, 8], %ids: i64[4], %out: f32[@n, 8])
// CHECK-NEXT:     scheduled [parallel(i), vectorize(j, 4)]
// CHECK-NEXT:     schedule [split(t, 2, outer, inner)] {
// CHECK-NEXT:   %half = loop.literal -0.5 : f32
// CHECK-NEXT:   loop.for [i < @n parallel, t < 1, u < 2 unroll, j < min(4, @n + 1) vector 4] {
// CHECK-NEXT:     %id = loop.load %ids[j]
// CHECK-NEXT:     %column = loop.check %id < 8
// CHECK-NEXT:     %picked = loop.load %x[i, %column]
// CHECK-NEXT:     %top = loop.reduce max [k < 3, l < 2 unroll] : f32 {
// CHECK-NEXT:       loop.prefetch %x at [8 * i + 64]
// CHECK-NEXT:       %near = loop.load %x[i + k - 1 ?, (3 * j + l) mod 8] else -inf
// CHECK-NEXT:       loop.yield %near
// CHECK-NEXT:     }
// CHECK-NEXT:     %number = loop.index [i floordiv 2]
// CHECK-NEXT:     %real = loop.compute cast %number : f32
// CHECK-NEXT:     %below = loop.compute lt %top, %real : i1
// CHECK-NEXT:     %chosen = loop.compute select %below, %picked, %half : f32
// CHECK-NEXT:     loop.store %chosen, %out[i, 4 * u + j]
// CHECK-NEXT:   }
// CHECK-NEXT:   loop.for [b < 2 block, o < 2 ordered, h < 32 thread] {
// CHECK-NEXT:     %tile = loop.alloc in shared at 64 : ui8[32]
// CHECK-NEXT:     %own = loop.alloc in registers : f64[]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%x: f32[@n, 8], %out: f32[8 * @n]) inputs ["x"] outputs ["out"] {
// CHECK-NEXT:   loop.require [@n mod 2] == 0, "n must be even"
// CHECK-NEXT:   %ids = loop.constant [0, -1, 2, 7] : i64[4]
// CHECK-NEXT:   %middle = loop.alloc at 128 * @n : f32[@n, 8]
// CHECK-NEXT:   loop.call @every_op(%x, %ids, %middle)
// CHECK-NEXT:       for [{op = "conv", sources = ["a", "b"], strides = [2, 2], channels_last = true, epsilon = 1.0e-05}]
// CHECK-NEXT:   %view = loop.view %out : f32[@n, 8] loc("flatten")
// CHECK-NEXT:   loop.call @every_op(%middle, %ids, %view)
// CHECK-NEXT: }
