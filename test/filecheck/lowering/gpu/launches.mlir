// RUN: nnopt %s --target cuda:sm_80 -p loop-to-gpu | nnopt - --target cuda:sm_80 | filecheck %s

// Each outermost loop is a launch. Memory between two of them comes from the program.

loop.kernel @two_steps(%x: f32[3, 5, 20], %out: f32[300]) {
  %between = loop.alloc : f32[300]
  loop.for [row < 3 block, column < 5 block, t < 20 thread] {
    %a = loop.load %x[row, column, t]
    loop.store %a, %between[100 * row + 20 * column + t]
  }
  loop.for [part < 3 block, u < min(128, 300 - 128 * part) thread] {
    %b = loop.load %between[299 - 128 * part - u]
    loop.store %b, %out[128 * part + u]
  }
}

// CHECK:      gpux.ids [block < 15, thread < 20] = %{{.*}} bits 32 {
// CHECK-NEXT:   gpux.let [row < 3, column < 5] = [block floordiv 5, block mod 5] {
// CHECK-NEXT:     loop.load %x[row, column, thread]
// CHECK:      sym_name = "two_steps_0"
// CHECK:      gpux.ids [block < 3, thread < 128]
// CHECK:        gpux.guard [thread < min(128, 300 - 128 * part)] {
// CHECK:      sym_name = "two_steps_1"

// A grid of unknown size may take several launches, and its indices may need 64 bits.

loop.kernel @gather(%x: f32[300], %at: i64[@n], %out: f32[@n]) {
  loop.for [i < @n block] {
    %given = loop.load %at[i]
    %position = loop.check %given < 300
    %value = loop.load %x[%position]
    loop.store %value, %out[i]
  }
}

// CHECK:      gpux.ids [block < min(2097152, @n), thread < 1] = %{{.*}} symbols [@"#first_block", @n] bits 64 {
// CHECK-NEXT:   gpux.let [i < @n] = [@"#first_block" + block] {

// So do the indices of a buffer of fixed size, if it is large enough.

loop.kernel @corner(%x: f32[70000, 70000], %out: f32[]) {
  %last = loop.load %x[69999, 69999]
  loop.store %last, %out[]
}

// CHECK:      gpux.ids [block < 1, thread < 1] = %{{.*}} bits 64 {

loop.program @main(%x: f32[3, 5, 20], %at: i64[@n], %large: f32[70000, 70000], %out: f32[@n], %last: f32[])
    inputs ["x", "at", "large"] outputs ["out", "last"] {
  %turned = loop.alloc : f32[300]
  loop.call @two_steps(%x, %turned)
  loop.call @gather(%turned, %at, %out)
  loop.call @corner(%large, %last)
}

// CHECK:      loop.program @main
// CHECK:        %[[BETWEEN:.*]] = loop.alloc at 1216 : f32[300]
// CHECK-NEXT:   gpux.launch @two_steps_0(%x, %[[BETWEEN]]) blocks [15] threads 20 call 0{{$}}
// CHECK-NEXT:   gpux.launch @two_steps_1(%[[BETWEEN]], %turned) blocks [3] threads 128 call 0{{$}}
// CHECK-NEXT:   gpux.launch @gather_0(%turned, %at, %out) blocks [@n] threads 1 symbols [@"#first_block", @n] call 1 checked
// CHECK-NEXT:   gpux.launch @corner_0(%large, %last) blocks [1] threads 1 call 2{{$}}
