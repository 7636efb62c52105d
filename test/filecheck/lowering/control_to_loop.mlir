// RUN: xdsl-opt %s --split-input-file -p nnopt-nn-to-loop | filecheck %s

// Each branch leaves its value in the one buffer of the result.
func.func @main(%c: !nn.tensor<i1[]>, %x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %r = nn.if (%c) {
    %a = nn.neg %x : f32[4]
    nn.yield %a
  } {
    nn.yield %x
  }
  func.return %r : !nn.tensor<f32[4]>
}
// CHECK:      loop.program @main(%c: i1[], %x: f32[4], [[OUT:%\w+]]: f32[4])
// CHECK-NEXT:   loop.if %c {
// CHECK:          loop.call @neg(%x,
// CHECK:        } {
// CHECK-NEXT:     loop.copy %x, [[OUT]]
// CHECK-NEXT:   }

// -----

// A row is stacked before the carried value that it came from is replaced.
func.func @main(%x: !nn.tensor<f32[4]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f32[3, 4]>) {
  %last, %rows = nn.for [3] (%x) {
  ^bb0(%step: !nn.tensor<i64[]>, %v: !nn.tensor<f32[4]>):
    %next = nn.add %v, %x : f32[4]
    nn.yield %next, %v
  }
  func.return %last, %rows : !nn.tensor<f32[4]>, !nn.tensor<f32[3, 4]>
}
// CHECK:      loop.program @main(%x: f32[4], [[LAST:%\w+]]: f32[4], [[ROWS:%\w+]]: f32[3, 4])
// CHECK-NEXT:   loop.copy %x, [[LAST]]
// CHECK-NEXT:   [[STEP:%\w+]] = loop.alloc : i64[]
// CHECK-NEXT:   loop.repeat [[STEP]] < 3 {
// CHECK-NEXT:     [[NEXT:%\w+]] = loop.alloc : f32[4]
// CHECK-NEXT:     loop.call @add([[LAST]], %x, [[NEXT]])
// CHECK:          loop.copy [[LAST]], [[ROWS]], [[STEP]]
// CHECK-NEXT:     loop.copy [[NEXT]], [[LAST]]
// CHECK-NEXT:   }

// -----

// The condition is a copy, for the caller's input must not change.
func.func @main(%c: !nn.tensor<i1[]>) -> !nn.tensor<i1[]> {
  %stopped = nn.while (%c) {
  ^bb0(%go: !nn.tensor<i1[]>):
    %again = nn.xor %go, %c : i1[]
    nn.yield %again
  }
  func.return %stopped : !nn.tensor<i1[]>
}
// CHECK:      loop.program @main(%c: i1[], [[GO:%\w+]]: i1[])
// CHECK-NEXT:   loop.copy %c, [[GO]]
// CHECK-NEXT:   loop.while [[GO]] {
// CHECK-NEXT:     [[AGAIN:%\w+]] = loop.alloc : i1[]
// CHECK-NEXT:     loop.call @xor([[GO]], %c, [[AGAIN]])
// CHECK:          loop.copy [[AGAIN]], [[GO]]
// CHECK-NEXT:   }

// -----

// An output whose size comes from data is published, as the caller could not allocate it.
func.func @main(%k: !nn.tensor<i64[]>) -> !nn.tensor<i64[@m]> {
  nn.bind @m = %k loc("count")
  %numbers = nn.iota {count = @m} : i64[@m]
  func.return %numbers : !nn.tensor<i64[@m]>
}
// CHECK:      loop.program @main(%k: i64[], [[OUT:%\w+]]: i64[@m])
// CHECK-NEXT:   loop.bind %k as @m, "node 'count'{{.*}}"
// CHECK-NEXT:   [[NUMBERS:%\w+]] = loop.alloc : i64[@m]
// CHECK-NEXT:   loop.call @iota([[NUMBERS]])
// CHECK:        loop.publish [[NUMBERS]], [[OUT]]

// -----

// Updates are applied in order, because two may name one place. Each index is checked.
func.func @main(%x: !nn.tensor<f32[4]>, %i: !nn.tensor<i64[@n]>, %u: !nn.tensor<f32[@n]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f32[4]>, !nn.tensor<i64[@n]>) {
  %scattered = nn.scatter %x, %i, %u {combine = add} : f32[4]
  %sums = nn.cumulative %x {combine = add, axis = 0} : f32[4]
  %checked = nn.check_index %i {extent = 4} : i64[@n]
  func.return %scattered, %sums, %checked : !nn.tensor<f32[4]>, !nn.tensor<f32[4]>, !nn.tensor<i64[@n]>
}
// CHECK:      loop.kernel @scatter(
// CHECK-NEXT:   loop.for [i0 < 4] {
// CHECK:        loop.for [u0 < @n ordered] {
// CHECK-NEXT:     %1 = loop.load %x_1[u0]
// CHECK-NEXT:     %2 = loop.check %1 < 4
// CHECK-NEXT:     %3 = loop.load %out[%2]
// CHECK-NEXT:     %4 = loop.load %x_2[u0]
// CHECK-NEXT:     %5 = loop.compute add %3, %4 : f32
// CHECK-NEXT:     loop.store %5, %out[%2]
// CHECK:      loop.kernel @cumulative(
// CHECK-NEXT:   %0 = loop.load %x[0]
// CHECK-NEXT:   loop.store %0, %out[0]
// CHECK-NEXT:   loop.for [i0 < 3 ordered] {
// CHECK-NEXT:     %1 = loop.load %out[i0]
// CHECK-NEXT:     %2 = loop.load %x[i0 + 1]
// CHECK-NEXT:     %3 = loop.compute add %1, %2 : f32
// CHECK-NEXT:     loop.store %3, %out[i0 + 1]
// CHECK:      loop.kernel @check_index(
// CHECK:          %1 = loop.check %0 < 4
// CHECK-NEXT:     loop.store %1, %out[i0]
