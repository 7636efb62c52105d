// RUN: nnopt %s -p apply-schedules | filecheck %s

// Two tiles of 8 rows share the next panel, however many there are. A lone tile stays in its own.
loop.kernel @product(%x: f32[@m, 4], %w: f32[4, 4], %out: f32[@m, 4])
    schedule [split(n, 2, panel, lane), split(m, 8, tile, row), reorder(panel, tile, row, lane),
              pack(1, panel, k, lane), unroll(row), prefetch(1, panel, tile)] {
  loop.for [m < @m, n < 4] {
    %0 = loop.reduce add [k < 4] : f32 {
      %1 = loop.load %x[m, k]
      %2 = loop.load %w[k, n]
      %3 = loop.compute mul %1, %2 : f32
      loop.yield %3
    }
    loop.store %0, %out[m, n]
  }
}
loop.program @main(%x: f32[@m, 4], %out: f32[@m, 4]) inputs ["x"] outputs ["y"] {
  %w = loop.constant [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0] : f32[4, 4]
  loop.call @product(%x, %w, %out)
}

// CHECK: loop.prefetch %w at [
// CHECK-DAG: 4 * (tile mod 2)
// CHECK-DAG: min(
