// RUN: nnopt %s | nnopt - | filecheck %s

loop.kernel @prefix_sum(%x: f32[8], %count: i64[1], %out: f32[1]) {
  %n = loop.load %count[0]
  loop.let [kept < 9] = %n {
    %sum = loop.reduce add [i < kept] : f32 {
      %term = loop.load %x[i]
      loop.yield %term
    }
    loop.store %sum, %out[0]
  }
}
loop.program @main(%x: f32[8], %count: i64[1], %y: f32[1]) inputs ["x", "count"] outputs ["y"] {
  loop.call @prefix_sum(%x, %count, %y)
}

// CHECK:      loop.let [kept < 9] = %n {
// CHECK-NEXT:   %sum = loop.reduce add [i < kept]
