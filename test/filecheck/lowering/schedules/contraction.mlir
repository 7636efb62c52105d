// RUN: nnopt %s -p fuse,schedule --target x86-64-v3 --threads 4 --emit loop | filecheck %s
// RUN: nnopt %s -p fuse,schedule --target aarch64 --threads 1 --emit loop | filecheck %s --check-prefix=SERIAL

// The shape of the chosen schedules. Their tile and block sizes are free to change.

func.func @main(%x: !nn.tensor<f32[@n, 256]>, %y: !nn.tensor<f32[96, 256]>, %long: !nn.tensor<f32[512, 4096]>, %image: !nn.tensor<f32[1, 14, 14, 32]>, %tiny: !nn.tensor<f32[2, 2]>) -> (!nn.tensor<f32[@n, 512]>, !nn.tensor<f32[@n, 96]>, !nn.tensor<f32[512, 64]>, !nn.tensor<f32[1, 14, 14, 64]>, !nn.tensor<f32[2, 2]>) {
  %w = nn.constant "w" : f32[256, 512]
  %dense = nn.matmul %x, %w : f32[@n, 512]
  %turned = nn.transpose %y {order = [1, 0]} : f32[256, 96]
  %scores = nn.matmul %x, %turned : f32[@n, 96]
  %v = nn.constant "v" : f32[4096, 64]
  %deep = nn.matmul %long, %v : f32[512, 64]
  %filters = nn.constant "filters" : f32[64, 16, 3, 3]
  %grouped = nn.conv %image, %filters {groups = 2, strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 14, 14, 64]
  %small = nn.matmul %tiny, %tiny : f32[2, 2]
  func.return %dense, %scores, %deep, %grouped, %small : !nn.tensor<f32[@n, 512]>, !nn.tensor<f32[@n, 96]>, !nn.tensor<f32[512, 64]>, !nn.tensor<f32[1, 14, 14, 64]>, !nn.tensor<f32[2, 2]>
}

// Constant weights are packed in panels, and a tile of rows by lanes stays in registers.
// CHECK-LABEL: loop.kernel @matmul(
// CHECK-NEXT:    schedule [split(n, {{[0-9]+}}, panel, lane),
// CHECK-SAME:    parallel(block, panel)
// CHECK-SAME:    pack(1, panel, {{[a-z_, ]+}}, lane)
// CHECK-SAME:    unroll(row), vectorize(lane, 8)

// An operand that is neither constant nor contiguous is copied, a panel at a time.
// CHECK-LABEL: loop.kernel @matmul_v2(
// CHECK-NOT:     pack(
// CHECK:         cache({{[01]}}, panel_full,
// CHECK-NOT:     pack(

// A sum too long for the cache is cut into chunks.
// CHECK-LABEL: loop.kernel @matmul_v3(
// CHECK:         chunk(chunk, panel)
// CHECK-SAME:    prefetch(1,

// The groups of a convolution become a batch of products.
// CHECK-LABEL: loop.kernel @conv3x3(
// CHECK-NEXT:    schedule [split(c, 32, group, member),
// CHECK-SAME:    split(member, {{[0-9]+}}, panel, lane),
// CHECK-SAME:    pack(1, group, panel,

// This is too little work for a second thread.
// CHECK-LABEL: loop.kernel @matmul_v4(
// CHECK-NOT:     parallel(
// CHECK:         vectorize(
// CHECK-NOT:     parallel(
// CHECK:       loop.program

// SERIAL-NOT: parallel(
// SERIAL:     vectorize(lane, 4)
// SERIAL-NOT: parallel(
