// RUN: nnopt %s -O2 --target cortex-m4 --emit loop | nnopt - | filecheck %s
// RUN: nnopt %s -O2 --target cortex-m4 --emit asm | filecheck %s --check-prefix=ARM
// RUN: nnopt %s -O2 --target x86-64-v3 --emit loop | filecheck %s --check-prefix=VECTORS

func.func @main(%x: !nn.tensor<i8[1, 6, 20, 4]>, %w: !nn.tensor<i8[4, 1, 3, 3]>, %wide: !nn.tensor<i8[4, 1, 5, 5]>, %real: !nn.tensor<f32[1, 6, 20, 4]>, %taps: !nn.tensor<f32[4, 1, 2, 2]>) -> (!nn.tensor<i32[1, 6, 20, 4]>, !nn.tensor<i32[1, 6, 20, 4]>, !nn.tensor<f32[1, 5, 19, 4]>) {
  %a = nn.conv %x, %w {groups = 4, fill = -128, strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true, widening = true} : i32[1, 6, 20, 4]
  %b = nn.conv %x, %wide {groups = 4, strides = [1, 1], pads = [2, 2, 2, 2], dilations = [1, 1], channels_last = true, widening = true} : i32[1, 6, 20, 4]
  %c = nn.conv %real, %taps {groups = 4, strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[1, 5, 19, 4]
  func.return %a, %b, %c : !nn.tensor<i32[1, 6, 20, 4]>, !nn.tensor<i32[1, 6, 20, 4]>, !nn.tensor<f32[1, 5, 19, 4]>
}

// The first and the last row have compact loops of their own.
// CHECK-LABEL: loop.kernel @depthwise3x3(
// CHECK:       loop.for [c < 4] {
// CHECK-NEXT:    loop.for [w_at0 < 20 slide 1] {
// CHECK:         loop.for [h < 4, w < 20 slide 4] {
// CHECK-NEXT:      loop.reduce add [kh < 3 dot, kw < 3 unroll]
// CHECK:         loop.for [w_at5 < 20 slide 1] {

// Four padded rows are too many to copy.
// CHECK-LABEL: loop.kernel @depthwise5x5(
// CHECK:       loop.for [c < 4, h < 6, w < 20 slide 1] {

// Sliding would change the order in which floats are added.
// CHECK-LABEL: loop.kernel @depthwise2x2(
// CHECK-NOT:   slide

// It multiplies in pairs and in halves, and its loops end on inequality.
// ARM-LABEL: kernel.depthwise3x3:
// ARM-DAG:   pkhbt
// ARM-DAG:   smlad
// ARM-DAG:   smuad
// ARM-DAG:   smlabt
// ARM-NOT:   blt
// ARM-LABEL: kernel.depthwise5x5:

// VECTORS-NOT: slide
