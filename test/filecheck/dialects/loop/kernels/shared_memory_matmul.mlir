// RUN: nnopt %s | nnopt - | filecheck %s

// A GPU matmul. Each block of 8x8 threads computes one tile of the result, staging tiles of both
// operands in shared memory. Every thread loop ends in a barrier, so what a thread carries from one
// to the next is an allocation indexed by the thread axes. On a CPU they all run as plain loops.

loop.kernel @matmul(%a: f32[@m, @k], %b: f32[@k, @n], %out: f32[@m, @n]) {
  %zero = loop.literal 0.0 : f32
  loop.for [by < (@m + 7) floordiv 8 block, bx < (@n + 7) floordiv 8 block] {
    %a_tile = loop.alloc in shared : f32[8, 8]
    %b_tile = loop.alloc in shared : f32[8, 8]
    %sums = loop.alloc in registers : f32[8, 8]
    loop.for [clear_y < 8 thread, clear_x < 8 thread] {
      loop.store %zero, %sums[clear_y, clear_x]
    }
    loop.for [step < (@k + 7) floordiv 8 ordered] {
      loop.for [fetch_y < 8 thread, fetch_x < 8 thread] {
        %from_a = loop.load %a[8 * by + fetch_y ?, 8 * step + fetch_x ?] else 0.0
        loop.store %from_a, %a_tile[fetch_y, fetch_x]
        %from_b = loop.load %b[8 * step + fetch_y ?, 8 * bx + fetch_x ?] else 0.0
        loop.store %from_b, %b_tile[fetch_y, fetch_x]
      }
      loop.for [y < 8 thread, x < 8 thread] {
        %part = loop.reduce add [k < 8 unroll] : f32 {
          %left = loop.load %a_tile[y, k]
          %right = loop.load %b_tile[k, x]
          %product = loop.compute mul %left, %right : f32
          loop.yield %product
        }
        %old = loop.load %sums[y, x]
        %new = loop.compute add %old, %part : f32
        loop.store %new, %sums[y, x]
      }
    }
    loop.for [out_y < min(8, @m - 8 * by) thread, out_x < min(8, @n - 8 * bx) thread] {
      %sum = loop.load %sums[out_y, out_x]
      loop.store %sum, %out[8 * by + out_y, 8 * bx + out_x]
    }
  }
}
loop.program @main(%a: f32[@m, @k], %b: f32[@k, @n], %out: f32[@m, @n]) inputs ["a", "b"] outputs ["out"] {
  loop.call @matmul(%a, %b, %out)
}

// CHECK:      loop.for [by < (@m + 7) floordiv 8 block, bx < (@n + 7) floordiv 8 block] {
// CHECK-NEXT:   %a_tile = loop.alloc in shared : f32[8, 8]
// CHECK:        %sums = loop.alloc in registers : f32[8, 8]
// CHECK:        loop.for [step < (@k + 7) floordiv 8 ordered] {
// CHECK-NEXT:     loop.for [fetch_y < 8 thread, fetch_x < 8 thread] {
// CHECK-NEXT:       %from_a = loop.load %a[8 * by + fetch_y ?, 8 * step + fetch_x ?] else 0.0
// CHECK:        loop.for [out_y < min(8, @m - 8 * by) thread, out_x < min(8, @n - 8 * bx) thread] {
