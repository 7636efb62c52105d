// RUN: python %S/../../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p schedule --threads 1 --target x86-64-v3 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[1, 33, 33, 32]>, %unknown: !nn.tensor<f32[64, 32, 3, 3]>, %any: !nn.tensor<f32[1, @h, @w, 32]>) -> (!nn.tensor<f32[1, @h, @w, 32]>, !nn.tensor<f32[1, 33, 33, 64]>, !nn.tensor<f32[1, 33, 33, 64]>, !nn.tensor<f32[1, 33, 33, 64]>) {
  %w = nn.constant "w" : f32[64, 32, 3, 3]
  %0 = nn.conv %x, %w {strides = [1, 1], pads = [12, 12, 12, 12], dilations = [12, 12], channels_last = true} : f32[1, 33, 33, 64]
  %1 = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 33, 33, 64]
  %2 = nn.conv %x, %unknown {strides = [1, 1], pads = [18, 18, 18, 18], dilations = [18, 18], channels_last = true} : f32[1, 33, 33, 64]
  %v = nn.constant "v" : f32[32, 1, 7, 7]
  %3 = nn.conv %any, %v {groups = 32, strides = [1, 1], pads = [3, 3, 3, 3], dilations = [1, 1], channels_last = true} : f32[1, @h, @w, 32]
  func.return %3, %0, %1, %2 : !nn.tensor<f32[1, @h, @w, 32]>, !nn.tensor<f32[1, 33, 33, 64]>, !nn.tensor<f32[1, 33, 33, 64]>, !nn.tensor<f32[1, 33, 33, 64]>
}

// Two fifths of these windows' cells are padding.
// CHECK-LABEL: loop.kernel @conv3x3(
// CHECK: trim(kh), trim(kw)

// A thin border does not pay for it, and weights that are an input may be infinite.
// CHECK-LABEL: loop.kernel @conv3x3_v2(
// CHECK-NOT: trim(
// CHECK-LABEL: loop.kernel @conv3x3_v3(
// CHECK-NOT: trim(

// A large depthwise window skips the lines outside a dynamic image. Its tile runs along a line.
// CHECK-LABEL: loop.kernel @depthwise7x7(
// CHECK: trim(kh)]
