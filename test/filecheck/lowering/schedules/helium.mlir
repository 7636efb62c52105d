// RUN: nnopt %s -O2 --target cortex-m55 --emit loop | nnopt - | filecheck %s
// RUN: nnopt %s -O2 --target cortex-m55 --emit asm | filecheck %s --check-prefix=ARM
// RUN: nnopt %s -O2 --target cortex-m55:soft --emit asm | filecheck %s --check-prefix=SOFT

func.func @main(%x: !nn.tensor<i8[1, 4, 4, 16]>, %real: !nn.tensor<f32[64]>) -> (!nn.tensor<i8[1, 4, 4, 8]>, !nn.tensor<i8[1, 4, 4, 16]>, !nn.tensor<i32[1, 3, 3, 16]>, !nn.tensor<f32[64]>) {
  %offset = nn.constant [5] : i32[]
  %multiplier = nn.constant [1234567890] : i32[]
  %w_one = nn.constant [3] : i8[]
  %w = nn.broadcast %w_one {shape = [8, 16, 3, 3]} : i8[8, 16, 3, 3]
  %a = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true, widening = true} : i32[1, 4, 4, 8]
  %b = nn.rescale %a, %offset, %multiplier {to = i8, left = 4, right = 10, low = -128, high = 127} : i8[1, 4, 4, 8]
  %taps_one = nn.constant [-127] : i8[]
  %taps = nn.broadcast %taps_one {shape = [16, 1, 3, 3]} : i8[16, 1, 3, 3]
  %c = nn.conv %x, %taps {groups = 16, strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true, widening = true} : i32[1, 4, 4, 16]
  %d = nn.rescale %c, %offset, %multiplier {to = i8, left = 4, right = 10, low = -128, high = 127} : i8[1, 4, 4, 16]
  %least_one = nn.constant [-128] : i8[]
  %least = nn.broadcast %least_one {shape = [16, 1, 2, 2]} : i8[16, 1, 2, 2]
  %e = nn.conv %x, %least {groups = 16, strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true, widening = true} : i32[1, 3, 3, 16]
  %f = nn.mul %real, %real : f32[64]
  func.return %b, %d, %e, %f : !nn.tensor<i8[1, 4, 4, 8]>, !nn.tensor<i8[1, 4, 4, 16]>, !nn.tensor<i32[1, 3, 3, 16]>, !nn.tensor<f32[64]>
}

// Two padded windows are copied, and are then one run each.
// CHECK-LABEL: loop.kernel @conv3x3_requantize(
// CHECK:       loop.alloc : i8[2, 3, 3, 16]
// CHECK:       loop.for [panel < 2, row < 2 unroll, lane < 4 vector 4] {
// CHECK-NEXT:    loop.reduce add [{{.*}} < 144 dot]

// CHECK-LABEL: loop.kernel @depthwise3x3_requantize(
// CHECK:       part < 4 unroll, lane < 4 vector 4] {
// CHECK-NEXT:    loop.reduce add [cells < 9 dot16]

// Twice -128 times -128 does not fit in 16 bits.
// CHECK-LABEL: loop.kernel @depthwise2x2(
// CHECK:       lane < 4 vector 4] {
// CHECK-NEXT:    loop.reduce add [kh < 2 unroll, kw < 2 unroll]

// Helium would flush subnormals.
// CHECK-LABEL: loop.kernel @mul(
// CHECK-NOT:   vector 4

// ARM-LABEL: kernel.conv3x3_requantize:
// ARM:       vmlava.s8
// ARM:       vmulh.s32
// ARM:       vqshrnb.s32
// ARM-LABEL: kernel.depthwise3x3_requantize:
// ARM-DAG:   vmullb.s8
// ARM-DAG:   vmullt.s8
// ARM:       vqmovnt.s16
// ARM:       vstrb.8

// Firmware for this ABI leaves Helium off.
// SOFT-NOT: vml
// SOFT-NOT: vldr
