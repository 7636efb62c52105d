// RUN: nnopt %s --target cuda:sm_80 -p loop-to-gpu | nnopt - --target cuda:sm_80 | filecheck %s

loop.kernel @copy(%x: f32[60], %out: f32[60]) {
  loop.for [part < 3 block, t < 20 thread] {
    %a = loop.load %x[20 * part + t]
    loop.store %a, %out[20 * part + t]
  }
}

// CHECK:      gpux.ids [block < 6, thread < 20]
// CHECK-NEXT:   gpux.guard [block < 3] {
// CHECK-NEXT:     gpux.let [block_0 < 3, thread_0 < 20] = [block, thread] {
// CHECK:        gpux.guard [2 < block] {
// CHECK-NEXT:     gpux.let [block_1 < 3, thread_1 < 20] = [block - 3, thread] {

loop.program @main(%x: f32[60], %a: f32[60], %b: f32[60], %c: f32[60]) inputs ["x"] outputs ["a", "b", "c"] {
  loop.call @copy(%x, %a)
  loop.call @copy(%x, %b)
  // The next reads what one of those writes, and the one after it overwrites what that reads.
  loop.call @copy(%b, %c)
  loop.call @copy(%x, %b)
  // The last writes the same memory again.
  loop.call @copy(%a, %b)
}

// CHECK:      loop.program @main
// CHECK-NEXT:   gpux.launch @copy_0_joined_0(%x, %a, %b) blocks [6] threads 20 call 0 also [1]
// CHECK-NEXT:   gpux.launch @copy_0(%b, %c)
// CHECK-NEXT:   gpux.launch @copy_0(%x, %b)
// CHECK-NEXT:   gpux.launch @copy_0(%a, %b)
