// RUN: nnopt %s -p fuse,schedule --target x86-64-v3 --threads 4 --emit loop | filecheck %s

// The shape of the chosen schedules. Their strip and tile sizes are free to change.

func.func @main(%x: !nn.tensor<f32[512, 384]>, %row: !nn.tensor<f32[384]>, %image: !nn.tensor<f32[1, 28, 28, 32]>, %double: !nn.tensor<f64[100]>) -> (!nn.tensor<f32[512, 384]>, !nn.tensor<f32[512, 384]>, !nn.tensor<f32[1, 28, 28, 32]>, !nn.tensor<f32[1, 384]>, !nn.tensor<f32[512, 1]>, !nn.tensor<f32[512, 384]>, !nn.tensor<f64[100]>) {
  %flat = nn.relu %x : f32[512, 384]
  %broadcast = nn.add %x, %row : f32[512, 384]
  %filters = nn.constant "filters" : f32[32, 1, 3, 3]
  %depthwise = nn.conv %image, %filters {groups = 32, strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 28, 28, 32]
  %columns = nn.reduce %x {kind = sum, axes = [0]} : f32[1, 384]
  %rows = nn.reduce %x {kind = sum, axes = [1]} : f32[512, 1]
  %softmax = nn.softmax %x {axis = 1} : f32[512, 384]
  %wide = nn.neg %double : f64[100]
  func.return %flat, %broadcast, %depthwise, %columns, %rows, %softmax, %wide : !nn.tensor<f32[512, 384]>, !nn.tensor<f32[512, 384]>, !nn.tensor<f32[1, 28, 28, 32]>, !nn.tensor<f32[1, 384]>, !nn.tensor<f32[512, 1]>, !nn.tensor<f32[512, 384]>, !nn.tensor<f64[100]>
}

// Axes that run on in memory are merged.
// CHECK-LABEL: loop.kernel @relu(
// CHECK-NEXT:    schedule [merge(i0, i1, flat), split(flat, {{[0-9]+}}, strip, lane), parallel(strip), vectorize(lane, 8)]

// A broadcast keeps them apart.
// CHECK-LABEL: loop.kernel @add(
// CHECK-NEXT:    schedule [split(i1, {{[0-9]+}}, strip, lane), parallel(i0), vectorize(lane, 8)]

// The lanes of a depthwise convolution are channels, and neighbouring results share loads.
// CHECK-LABEL: loop.kernel @depthwise3x3(
// CHECK-NEXT:    schedule [split(c, {{[0-9]+}}, strip, lane), split(w, {{[0-9]+}}, tile, row),
// CHECK-SAME:    unroll(row), unroll(kw), pack(1,
// CHECK-SAME:    vectorize(lane, 8)]

// A sum down the columns has its lanes across the results, and a sum along rows within each.
// CHECK-LABEL: loop.kernel @reduce_sum(
// CHECK-NEXT:    schedule [split(i1, {{[0-9]+}}, strip, lane),
// CHECK-LABEL: loop.kernel @reduce_sum_v2(
// CHECK-NEXT:    schedule [split(k1, {{[0-9]+}}, strip, lane), vectorize(lane, 8), parallel(i0)]

// Each pass over the row of a softmax gets lanes of its own.
// CHECK-LABEL: loop.kernel @softmax(
// CHECK-NEXT:    vectorize(lane, 8)
// CHECK-SAME:    vectorize(lane_2, 8)
// CHECK-SAME:    vectorize(lane_3, 8)
// CHECK-SAME:    parallel(i0)]

// Doubles take half as many lanes, and a hundred of them are not worth a second thread.
// CHECK-LABEL: loop.kernel @neg(
// CHECK-NEXT:    schedule [split(i0, {{[0-9]+}}, strip, lane), vectorize(lane, 4)]
