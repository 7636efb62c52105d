// RUN: nnopt %s -p fuse,chain --target x86-64-v4 --threads 2 --emit loop | filecheck %s
// RUN: nnopt %s -p fuse,chain,schedule --target x86-64-v4 --threads 2 --emit loop | filecheck %s --check-prefix=SCHEDULE

func.func @main(%q: !nn.tensor<f32[4, 1024, 32]>, %k: !nn.tensor<f32[4, 32, 1024]>, %v: !nn.tensor<f32[4, 1024, 32]>, %image: !nn.tensor<f32[1, 256, 128, 8]>, %small: !nn.tensor<f32[16, 16]>) -> (!nn.tensor<f32[4, 1024, 32]>, !nn.tensor<f32[1, 256, 128, 96]>, !nn.tensor<f32[4, 1024, 1024]>, !nn.tensor<f32[4, 1024, 1024]>, !nn.tensor<f32[16, 16]>) {
  %scores = nn.matmul %q, %k : f32[4, 1024, 1024] loc("scores")
  %shares = nn.softmax %scores {axis = 2} : f32[4, 1024, 1024] loc("shares")
  %mixed = nn.matmul %shares, %v : f32[4, 1024, 32] loc("mixed")

  %w = nn.constant "w" : f32[96, 8, 1, 1]
  %wide = nn.conv %image, %w {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[1, 256, 128, 96]
  %pooled = nn.max_pool %wide {window = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 256, 128, 96]

  %kept = nn.matmul %v, %k : f32[4, 1024, 1024]
  %also = nn.softmax %kept {axis = 1} : f32[4, 1024, 1024]

  %square = nn.matmul %small, %small : f32[16, 16]
  %little = nn.softmax %square {axis = 1} : f32[16, 16]
  func.return %mixed, %pooled, %kept, %also, %little : !nn.tensor<f32[4, 1024, 32]>, !nn.tensor<f32[1, 256, 128, 96]>, !nn.tensor<f32[4, 1024, 1024]>, !nn.tensor<f32[4, 1024, 1024]>, !nn.tensor<f32[16, 16]>
}

// Attention runs for a few queries of one head at a time, so its scores never reach memory.
// CHECK-LABEL: loop.kernel @attention(
// CHECK-NEXT:    loop.for [i0 < 4, query_share < 4] {
// CHECK-NEXT:      %keys = loop.alloc : f32[16, 32, 64]
// CHECK:           loop.for [turn < {{.*}}] {
// CHECK:             %scores = loop.alloc : f32[48, 1040]

// A window needs a halo of rows, which is kept inside the image.
// CHECK-LABEL: loop.kernel @conv1x1_max_pool(
// CHECK-NEXT:    loop.for [h_tile < {{[0-9]+}}] {
// CHECK-NEXT:      loop.alloc : f32[1, {{[0-9]+}}, 128, 96]
// CHECK:           loop.load %x[0, {{.*}}max({{.*}}

// CHECK-LABEL: loop.program
// CHECK-NEXT:    loop.call @attention(%q, %k, %v,
// CHECK-NEXT:      "scores"{{.*}}"shares"{{.*}}"mixed"
// CHECK:         loop.call @conv1x1_max_pool(

// A value that is also an output must be stored, and a small one is in cache already.
// CHECK:         loop.call @matmul{{(_v[0-9])?}}(%v, %k,
// CHECK:         loop.call @softmax_v{{[0-9]}}(
// CHECK:         loop.call @matmul{{(_v[0-9])?}}(%small,
// CHECK:         loop.call @softmax_v{{[0-9]}}(

// The tiles are shared among the threads, and both products keep their sums in registers.
// SCHEDULE-LABEL: loop.kernel @attention(
// SCHEDULE-NEXT:    schedule [parallel(i0, query_share),
// SCHEDULE-NOT:     parallel(
// SCHEDULE:         unroll(tile_row), vectorize(tile_lane_2, 16)
// SCHEDULE-NOT:     parallel(
// SCHEDULE:       loop.for
