// RUN: nnopt %s -p fuse,schedule,apply-schedules --target cuda:sm_90 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[16, 56, 56, 64]>, %w: !nn.tensor<f32[64, 64, 3, 3]>, %d: !nn.tensor<f32[64, 1, 3, 3]>) -> (!nn.tensor<f32[16, 56, 56, 64]>, !nn.tensor<f32[16, 56, 56, 64]>) {
  %dense = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[16, 56, 56, 64]
  %active = nn.relu %dense : f32[16, 56, 56, 64]
  %depthwise = nn.conv %x, %d {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], groups = 64, channels_last = true} : f32[16, 56, 56, 64]
  func.return %active, %depthwise : !nn.tensor<f32[16, 56, 56, 64]>, !nn.tensor<f32[16, 56, 56, 64]>
}

// A convolution is a product whose copy to shared memory has the padding. The ReLU reads registers.
// CHECK-LABEL: @conv3x3_relu(
// CHECK:      %[[SUMS:.*]] = loop.alloc in registers
// CHECK:      %a_tile = loop.alloc in shared
// CHECK:      loop.for [step < {{[0-9]+}} ordered] {
// CHECK:        loop.load %x[{{.*}} ?, {{.*}} ?, {{.*}}] else 0.0
// CHECK:        loop.reduce add [term < {{[0-9]+}} unroll] : f32 {
// CHECK-NEXT:     loop.load %a_tile[
// CHECK:      loop.for [row_finish_t < {{[0-9]+}} thread,
// CHECK-NEXT:   loop.load %[[SUMS]][
// CHECK-NEXT:   loop.compute max
// CHECK-NEXT:   loop.store %{{.*}}, %out[

// A depthwise one has no product to tile. A thread takes four windows that overlap.
// CHECK-LABEL: @depthwise3x3(
// CHECK-NOT:  in shared
// CHECK:      loop.for [group < 1568 block, t < 128 thread, row < 4 unroll, lane < 4 vector 4] {
// CHECK-NEXT:   loop.reduce add [kh < 3 unroll, kw < 3 unroll]
