// RUN: xdsl-opt %s --split-input-file -p nnopt-apply-schedules | filecheck %s

loop.kernel @split_evenly(%x: f32[12], %out: f32[12])
    schedule [split(i, 4, tile, lane)] {
  loop.for [i < 12] {
    %value = loop.load %x[i]
    loop.store %value, %out[i]
  }
}
// CHECK:      loop.kernel @split_evenly(%x: f32[12], %out: f32[12])
// CHECK-NEXT:     scheduled [split(i, 4, tile, lane)] {
// CHECK-NEXT:   loop.for [tile < 3, lane < 4] {
// CHECK-NEXT:     %value = loop.load %x[4 * tile + lane]
// CHECK-NEXT:     loop.store %value, %out[4 * tile + lane]
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

// The last tile is short.
loop.kernel @split_unevenly(%x: f32[10], %out: f32[10])
    schedule [split(i, 4, tile, lane)] {
  loop.for [i < 10] {
    %value = loop.load %x[i]
    loop.store %value, %out[i]
  }
}
// CHECK:      loop.kernel @split_unevenly(%x: f32[10], %out: f32[10])
// CHECK-NEXT:     scheduled [split(i, 4, tile, lane)] {
// CHECK-NEXT:   loop.for [tile < 3, lane < min(4, 10 - 4 * tile)] {
// CHECK-NEXT:     %value = loop.load %x[4 * tile + lane]
// CHECK-NEXT:     loop.store %value, %out[4 * tile + lane]
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

loop.kernel @split_a_symbol(%x: f32[@n], %out: f32[@n])
    schedule [split(i, 4, tile, lane)] {
  loop.for [i < @n] {
    %value = loop.load %x[i]
    loop.store %value, %out[i]
  }
}
// CHECK:      loop.kernel @split_a_symbol(%x: f32[@n], %out: f32[@n])
// CHECK-NEXT:     scheduled [split(i, 4, tile, lane)] {
// CHECK-NEXT:   loop.for [tile < (@n + 3) floordiv 4, lane < min(4, @n - 4 * tile)] {
// CHECK-NEXT:     %value = loop.load %x[4 * tile + lane]
// CHECK-NEXT:     loop.store %value, %out[4 * tile + lane]
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

// The last tile moves back instead.
loop.kernel @overlap(%x: f32[10], %out: f32[10])
    schedule [overlap(i, 4, tile, lane)] {
  loop.for [i < 10] {
    %value = loop.load %x[i]
    loop.store %value, %out[i]
  }
}
// CHECK:      loop.kernel @overlap(%x: f32[10], %out: f32[10])
// CHECK-NEXT:     scheduled [overlap(i, 4, tile, lane)] {
// CHECK-NEXT:   loop.for [tile < 3, lane < 4] {
// CHECK-NEXT:     %value = loop.load %x[lane + min(6, 4 * tile)]
// CHECK-NEXT:     loop.store %value, %out[lane + min(6, 4 * tile)]
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

loop.kernel @merge(%x: f32[@n, 5], %out: f32[@n, 5])
    schedule [merge(i, j, flat)] {
  loop.for [i < @n, j < 5] {
    %value = loop.load %x[i, j]
    loop.store %value, %out[i, j]
  }
}
// CHECK:      loop.kernel @merge(%x: f32[@n, 5], %out: f32[@n, 5])
// CHECK-NEXT:     scheduled [merge(i, j, flat)] {
// CHECK-NEXT:   loop.for [flat < 5 * @n] {
// CHECK-NEXT:     %value = loop.load %x[flat floordiv 5, flat mod 5]
// CHECK-NEXT:     loop.store %value, %out[flat floordiv 5, flat mod 5]
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

loop.kernel @reorder(%x: f32[3, 5], %out: f32[3, 5])
    schedule [reorder(j, i)] {
  loop.for [i < 3, j < 5] {
    %value = loop.load %x[i, j]
    loop.store %value, %out[i, j]
  }
}
// CHECK:      loop.kernel @reorder(%x: f32[3, 5], %out: f32[3, 5])
// CHECK-NEXT:     scheduled [reorder(j, i)] {
// CHECK-NEXT:   loop.for [j < 5, i < 3] {
// CHECK-NEXT:     %value = loop.load %x[i, j]
// CHECK-NEXT:     loop.store %value, %out[i, j]
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

loop.kernel @mark_axes(%x: f32[@n, 16], %out: f32[@n, 16])
    schedule [split(j, 8, strip, lane), parallel(i), unroll(strip), vectorize(lane, 4)] {
  loop.for [i < @n, j < 16] {
    %value = loop.load %x[i, j]
    loop.store %value, %out[i, j]
  }
}
// CHECK:      loop.kernel @mark_axes(%x: f32[@n, 16], %out: f32[@n, 16])
// CHECK-NEXT:     scheduled [split(j, 8, strip, lane), parallel(i), unroll(strip), vectorize(lane, 4)] {
// CHECK-NEXT:   loop.for [i < @n parallel, strip < 2 unroll, lane < 8 vector 4] {
// CHECK-NEXT:     %value = loop.load %x[i, 8 * strip + lane]
// CHECK-NEXT:     loop.store %value, %out[i, 8 * strip + lane]
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

// The weights are rearranged at compile time, and the next panel is fetched early.
loop.kernel @pack_and_prefetch(%w: f32[3, 2], %out: f32[3])
    schedule [split(i, 2, panel, lane), pack(0, panel, k, lane), prefetch(0, panel)] {
  loop.for [i < 3] {
    %sum = loop.reduce add [k < 2] : f32 {
      %term = loop.load %w[i, k]
      loop.yield %term
    }
    loop.store %sum, %out[i]
  }
}
loop.program @main(%out: f32[3]) inputs [] outputs ["out"] {
  %w = loop.constant [1.0, 2.0, 3.0, 4.0, 5.0, 6.0] : f32[3, 2]
  loop.call @pack_and_prefetch(%w, %out)
}
// CHECK:      loop.kernel @pack_and_prefetch(%w: f32[2, 2, 2], %out: f32[3])
// CHECK-NEXT:     scheduled [split(i, 2, panel, lane), pack(0, panel, k, lane), prefetch(0, panel)] {
// CHECK-NEXT:   loop.for [panel < 2, lane < min(2, 3 - 2 * panel)] {
// CHECK-NEXT:     %sum = loop.reduce add [k < 2] : f32 {
// CHECK-NEXT:       loop.prefetch %w at [4 * panel + 2 * k + 4]
// CHECK-NEXT:       %term = loop.load %w[panel, k, lane]
// CHECK-NEXT:       loop.yield %term
// CHECK-NEXT:     }
// CHECK-NEXT:     loop.store %sum, %out[2 * panel + lane]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%out: f32[3]) inputs [] outputs ["out"] {
// CHECK-NEXT:   %0 = loop.constant [1.0, 3.0, 2.0, 4.0, 5.0, 0.0, 6.0, 0.0] : f32[2, 2, 2]
// CHECK-NEXT:   loop.call @pack_and_prefetch(%0, %out)
// CHECK-NEXT: }

// -----

loop.kernel @cache(%w: f32[8, 5], %out: f32[8])
    schedule [split(i, 4, panel, lane), cache(0, panel, k, lane)] {
  loop.for [i < 8] {
    %sum = loop.reduce add [k < 5] : f32 {
      %term = loop.load %w[i, k]
      loop.yield %term
    }
    loop.store %sum, %out[i]
  }
}
// CHECK:      loop.kernel @cache(%w: f32[8, 5], %out: f32[8])
// CHECK-NEXT:     scheduled [split(i, 4, panel, lane), cache(0, panel, k, lane)] {
// CHECK-NEXT:   loop.for [panel < 2] {
// CHECK-NEXT:     %0 = loop.alloc : f32[5, 4]
// CHECK-NEXT:     loop.for [k_copy0 < 5, lane_copy0 < 4] {
// CHECK-NEXT:       %term = loop.load %w[4 * panel + lane_copy0, k_copy0]
// CHECK-NEXT:       loop.store %term, %0[k_copy0, lane_copy0]
// CHECK-NEXT:     }
// CHECK-NEXT:     loop.for [lane < 4] {
// CHECK-NEXT:       %sum = loop.reduce add [k < 5] : f32 {
// CHECK-NEXT:         %term_1 = loop.load %0[k, lane]
// CHECK-NEXT:         loop.yield %term_1
// CHECK-NEXT:       }
// CHECK-NEXT:       loop.store %sum, %out[4 * panel + lane]
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

loop.kernel @chunk(%w: f32[8, 40], %out: f32[8])
    schedule [split(i, 4, panel, lane), split(k, 16, chunks, part), chunk(chunks, panel)] {
  loop.for [i < 8] {
    %sum = loop.reduce add [k < 40] : f32 {
      %term = loop.load %w[i, k]
      loop.yield %term
    }
    loop.store %sum, %out[i]
  }
}
// CHECK:      loop.kernel @chunk(%w: f32[8, 40], %out: f32[8])
// CHECK-NEXT:     scheduled [split(i, 4, panel, lane), split(k, 16, chunks, part), chunk(chunks, panel)] {
// CHECK-NEXT:   loop.for [panel < 2] {
// CHECK-NEXT:     %0 = loop.alloc : f32[4]
// CHECK-NEXT:     loop.for [lane_clear < 4] {
// CHECK-NEXT:       %1 = loop.literal 0.0 : f32
// CHECK-NEXT:       loop.store %1, %0[lane_clear]
// CHECK-NEXT:     }
// CHECK-NEXT:     loop.for [chunks < 3 ordered, lane < 4] {
// CHECK-NEXT:       %sum = loop.reduce add [part < min(16, 40 - 16 * chunks)] : f32 {
// CHECK-NEXT:         %term = loop.load %w[4 * panel + lane, 16 * chunks + part]
// CHECK-NEXT:         loop.yield %term
// CHECK-NEXT:       }
// CHECK-NEXT:       %2 = loop.load %0[lane]
// CHECK-NEXT:       %3 = loop.compute add %2, %sum : f32
// CHECK-NEXT:       loop.store %3, %0[lane]
// CHECK-NEXT:     }
// CHECK-NEXT:     loop.for [lane_finish < 4] {
// CHECK-NEXT:       %sum_1 = loop.load %0[lane_finish]
// CHECK-NEXT:       loop.store %sum_1, %out[4 * panel + lane_finish]
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT: }

// -----

loop.kernel @spill(%w: f32[2, 8, 40], %out: f32[2, 8])
    schedule [split(m, 2, tile, row), unroll(row), vectorize(i, 8), spill(k, tile)] {
  loop.for [m < 2, i < 8] {
    %sum = loop.reduce add [k < 40] : f32 {
      %term = loop.load %w[m, i, k]
      loop.yield %term
    }
    %result = loop.compute tanh %sum : f32
    loop.store %result, %out[m, i]
  }
}
// CHECK:      loop.kernel @spill
// CHECK:        loop.for [tile < 1] {
// CHECK-NEXT:     %[[SUMS:.*]] = loop.alloc : f32[2, 8]
// CHECK-NEXT:     loop.for [row < 2 unroll, i < 8 vector 8] {
// CHECK-NEXT:       loop.reduce add [k < 40]
// CHECK:            loop.store %sum, %[[SUMS]][row, i]
// CHECK-NEXT:     }
// CHECK-NEXT:     loop.for [row_finish < 2, i_finish < 8 vector 8] {
// CHECK-NEXT:       loop.load %[[SUMS]][row_finish, i_finish]
// CHECK-NEXT:       loop.compute tanh
