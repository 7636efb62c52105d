// RUN: nnopt %s | nnopt - | filecheck %s

// Layer norm: two reductions over a row, the second using the first, then a loop that uses both.

loop.kernel @layer_norm(%x: f32[@rows, @width], %gain: f32[@width], %bias: f32[@width], %out: f32[@rows, @width]) {
  %epsilon = loop.literal 1.0e-05 : f32
  %width = loop.index [@width]
  %count = loop.compute cast %width : f32
  loop.for [row < @rows] {
    %sum = loop.reduce add [i < @width] : f32 {
      %term = loop.load %x[row, i]
      loop.yield %term
    }
    %mean = loop.compute div %sum, %count : f32
    %squares = loop.reduce add [j < @width] : f32 {
      %sample = loop.load %x[row, j]
      %deviation = loop.compute sub %sample, %mean : f32
      %square = loop.compute mul %deviation, %deviation : f32
      loop.yield %square
    }
    %variance = loop.compute div %squares, %count : f32
    %padded = loop.compute add %variance, %epsilon : f32
    %spread = loop.compute sqrt %padded : f32
    loop.for [k < @width] {
      %value = loop.load %x[row, k]
      %centred = loop.compute sub %value, %mean : f32
      %unit = loop.compute div %centred, %spread : f32
      %scale = loop.load %gain[k]
      %shift = loop.load %bias[k]
      %result = loop.compute fma %unit, %scale, %shift : f32
      loop.store %result, %out[row, k]
    }
  }
}
loop.program @main(%x: f32[@rows, @width], %gain: f32[@width], %bias: f32[@width], %out: f32[@rows, @width]) inputs ["x", "gain", "bias"] outputs ["out"] {
  loop.call @layer_norm(%x, %gain, %bias, %out)
}

// CHECK:      %width = loop.index [@width]
// CHECK:      loop.for [row < @rows] {
// CHECK-NEXT:   %sum = loop.reduce add [i < @width] : f32 {
// CHECK:        %squares = loop.reduce add [j < @width] : f32 {
// CHECK:          %deviation = loop.compute sub %sample, %mean : f32
// CHECK:        loop.for [k < @width] {
// CHECK:          %result = loop.compute fma %unit, %scale, %shift : f32
