// RUN: xdsl-opt %s -p nnopt-expand-math | filecheck %s

loop.kernel @exp_f32(%x: f32[]) {
  %value = loop.load %x[]
  %result = loop.compute exp %value : f32
  loop.store %result, %x[]
}
// CHECK-LABEL: @exp_f32(
// CHECK-NOT:     loop.compute exp
// CHECK:         loop.compute fma
// CHECK-NOT:     loop.compute exp
// CHECK:         loop.store

loop.kernel @erf_f32(%x: f32[]) {
  %value = loop.load %x[]
  %result = loop.compute erf %value : f32
  loop.store %result, %x[]
}
// CHECK-LABEL: @erf_f32(
// CHECK-NOT:     loop.compute erf
// CHECK:         loop.compute fma
// CHECK-NOT:     loop.compute erf
// CHECK:         loop.store

loop.kernel @tanh_f32(%x: f32[]) {
  %value = loop.load %x[]
  %result = loop.compute tanh %value : f32
  loop.store %result, %x[]
}
// CHECK-LABEL: @tanh_f32(
// CHECK-NOT:     loop.compute tanh
// CHECK:         loop.compute fma
// CHECK-NOT:     loop.compute tanh
// CHECK:         loop.store

loop.kernel @exp_f64(%x: f64[]) {
  %value = loop.load %x[]
  %result = loop.compute exp %value : f64
  loop.store %result, %x[]
}
// CHECK-LABEL: @exp_f64(
// CHECK-NEXT:    loop.load
// CHECK-NEXT:    %result = loop.compute exp %value : f64

// One logarithm at a time is left to the C library.
loop.kernel @log_f32(%x: f32[]) {
  %value = loop.load %x[]
  %result = loop.compute log %value : f32
  loop.store %result, %x[]
}
// CHECK-LABEL: @log_f32(
// CHECK-NEXT:    loop.load
// CHECK-NEXT:    %result = loop.compute log %value : f32

loop.kernel @log_in_vectors(%x: f32[8]) {
  loop.for [i < 8 vector 8] {
    %value = loop.load %x[i]
    %result = loop.compute log %value : f32
    loop.store %result, %x[i]
  }
}
// CHECK-LABEL: @log_in_vectors(
// CHECK-NOT:     {{loop.compute log|f64}}
// CHECK:         loop.store

// Only the step for large angles has float64.
loop.kernel @sin_in_vectors(%x: f32[8]) {
  loop.for [i < 8 vector 8] {
    %value = loop.load %x[i]
    %result = loop.compute sin %value : f32
    loop.store %result, %x[i]
  }
}
// CHECK-LABEL: @sin_in_vectors(
// CHECK-NOT:     {{loop.compute (sin|.*f64)}}
// CHECK:         loop.iterate 1 times
// CHECK:         f64

// Beside 1, a subnormal number is lost, so exp stops where those begin.
loop.kernel @exp_plus_one(%x: f32[]) {
  %one = loop.literal 1.0 : f32
  %value = loop.load %x[]
  %power = loop.compute exp %value : f32
  %result = loop.compute add %one, %power : f32
  loop.store %result, %x[]
}
// CHECK-LABEL: @exp_plus_one(
// CHECK:         loop.literal -87.3 : f32

loop.kernel @exp_plus_zero(%x: f32[]) {
  %zero = loop.literal 0.0 : f32
  %value = loop.load %x[]
  %power = loop.compute exp %value : f32
  %result = loop.compute add %zero, %power : f32
  loop.store %result, %x[]
}
// CHECK-LABEL: @exp_plus_zero(
// CHECK:         loop.literal -104.{{[0-9]+}} : f32
