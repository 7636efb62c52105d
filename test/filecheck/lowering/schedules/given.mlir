// RUN: xdsl-opt %s -p nnopt-schedule | filecheck %s

// The rules follow the module's own machine, and leave alone what has been scheduled already.

builtin.module attributes {loop.machine = #loop.machine<vector_bytes = 8, vector_registers = 16, l1_bytes = 32768, l2_bytes = 262144, threads = 1>} {
  loop.kernel @plain(%x: f32[64], %out: f32[64]) {
    loop.for [i < 64] {
      %value = loop.load %x[i]
      loop.store %value, %out[i]
    }
  }
  // CHECK-LABEL: @plain(
  // CHECK-NEXT:    vectorize(lane, 2)]

  loop.kernel @with_a_schedule(%x: f32[64], %out: f32[64])
      schedule [unroll(i)] {
    loop.for [i < 64] {
      %value = loop.load %x[i]
      loop.store %value, %out[i]
    }
  }
  // CHECK-LABEL: @with_a_schedule(
  // CHECK-NEXT:    schedule [unroll(i)] {

  loop.kernel @marked(%x: f32[64], %out: f32[64]) {
    loop.for [i < 64 unroll] {
      %value = loop.load %x[i]
      loop.store %value, %out[i]
    }
  }
  // CHECK-LABEL: @marked(
  // CHECK-NEXT:    loop.for [i < 64 unroll] {

  loop.kernel @in_order(%x: f32[64], %out: f32[64]) {
    loop.for [i < 64 ordered] {
      %value = loop.load %x[i]
      loop.store %value, %out[i]
    }
  }
  // CHECK-LABEL: @in_order(
  // CHECK-NEXT:    schedule [] {
  // CHECK-NEXT:    loop.for [i < 64 ordered] {
}
