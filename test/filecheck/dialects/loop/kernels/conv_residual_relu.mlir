// RUN: nnopt %s | nnopt - | filecheck %s

// A padded 3x3 convolution, channels last. The padding is a property of the load, and the bias,
// the residual and the ReLU are simply the ops that follow the reduction.

loop.kernel @conv(%x: f32[@n, 7, 9, 5], %w: f32[3, 3, 5, 20], %bias: f32[20], %skip: f32[@n, 7, 9, 20], %out: f32[@n, 7, 9, 20]) {
  %zero = loop.literal 0.0 : f32
  loop.for [n < @n, h < 7, w < 9, c < 20] {
    %sum = loop.reduce add [kh < 3, kw < 3, k < 5] : f32 {
      %pixel = loop.load %x[n, h + kh - 1 ?, w + kw - 1 ?, k] else 0.0
      %weight = loop.load %w[kh, kw, k, c]
      %product = loop.compute mul %pixel, %weight : f32
      loop.yield %product
    }
    %shift = loop.load %bias[c]
    %biased = loop.compute add %sum, %shift : f32
    %residual = loop.load %skip[n, h, w, c]
    %total = loop.compute add %biased, %residual : f32
    %active = loop.compute max %total, %zero : f32
    loop.store %active, %out[n, h, w, c]
  }
}
loop.program @main(%x: f32[@n, 7, 9, 5], %w: f32[3, 3, 5, 20], %bias: f32[20], %skip: f32[@n, 7, 9, 20], %out: f32[@n, 7, 9, 20]) inputs ["x", "w", "bias", "skip"] outputs ["out"] {
  loop.call @conv(%x, %w, %bias, %skip, %out)
}

// CHECK:      loop.for [n < @n, h < 7, w < 9, c < 20] {
// CHECK-NEXT:   %sum = loop.reduce add [kh < 3, kw < 3, k < 5] : f32 {
// CHECK-NEXT:     %pixel = loop.load %x[n, h + kh - 1 ?, kw + w - 1 ?, k] else 0.0
// CHECK:          loop.yield %product
// CHECK:        %active = loop.compute max %total, %zero : f32
// CHECK-NEXT:   loop.store %active, %out[n, h, w, c]
