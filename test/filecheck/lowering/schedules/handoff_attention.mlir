// RUN: nnopt %s -p schedule --target x86-64-v4 --threads 2 --emit loop | filecheck %s

loop.kernel @attention(%x: f32[2, 16], %count: i64[1], %out: f32[2, 16]) {
  loop.for [query_share < 2] {
    %n = loop.load %count[0]
    loop.let [skipped < 17] = %n {
      loop.for [i < 16 - skipped, tile_lane < 16] {
        %a = loop.load %x[query_share, tile_lane]
        %b = loop.compute tanh %a : f32
        loop.store %b, %out[query_share, tile_lane]
      }
    }
  }
}
loop.program @main(%x: f32[2, 16], %count: i64[1], %y: f32[2, 16]) inputs ["x", "count"] outputs ["y"] {
  loop.call @attention(%x, %count, %y)
}

// The body of a let runs once, and a loop that it shortens is no longer than its whole axis.
// CHECK-LABEL: loop.kernel @attention(
// CHECK-NOT: parallel
// CHECK: vectorize(tile_lane, 16)
// CHECK-NOT: parallel
