// RUN: xdsl-opt %s --split-input-file -p "nnopt-layout{lanes=16},nnopt-fuse{lanes=16}" | filecheck %s

// Three channels would leave most lanes idle, so the lanes run along the rows.
func.func @main(%x: !nn.tensor<f32[1, 3, 128, 128]>, %w: !nn.tensor<f32[3, 1, 7, 7]>) -> !nn.tensor<f32[1, 3, 128, 128]> {
  %0 = nn.conv %x, %w {strides = [1, 1], pads = [3, 3, 3, 3], dilations = [1, 1], groups = 3} : f32[1, 3, 128, 128]
  func.return %0 : !nn.tensor<f32[1, 3, 128, 128]>
}
// CHECK-LABEL: func.func
// CHECK-NEXT: nn.conv %x, %w {{.*}} : f32[1, 3, 128, 128]
// CHECK-NEXT: func.return

// -----

// So they do if the model is channels-last itself.
func.func @main(%x: !nn.tensor<f32[1, 128, 128, 2]>) -> !nn.tensor<f32[1, 116, 116, 2]> {
  %0 = nn.max_pool %x {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true, window = [13, 13]} : f32[1, 116, 116, 2]
  func.return %0 : !nn.tensor<f32[1, 116, 116, 2]>
}
// CHECK-LABEL: func.func
// CHECK: nn.transpose %x {order = [0, 3, 1, 2]}
// CHECK: nn.max_pool {{.*}} : f32[1, 2, 116, 116]

// -----

// Many channels and short rows go channels-last. The transposes would spoil the pool's vectors, so
// they stay apart, and the epilogue stays with the pool.
func.func @main(%x: !nn.tensor<f32[1, 256, 6, 6]>) -> !nn.tensor<f32[1, 256, 6, 6]> {
  %0 = nn.max_pool %x {strides = [1, 1], pads = [6, 6, 6, 6], dilations = [1, 1], window = [13, 13]} : f32[1, 256, 6, 6]
  %1 = nn.relu %0 : f32[1, 256, 6, 6]
  func.return %1 : !nn.tensor<f32[1, 256, 6, 6]>
}
// CHECK-LABEL: func.func
// CHECK-NEXT: nn.transpose %x {order = [0, 2, 3, 1]}
// CHECK-NEXT: nn.fused : f32[1, 6, 6, 256]
// CHECK-NEXT: nn.max_pool
// CHECK-NEXT: nn.relu
// CHECK-NEXT: nn.yield
// CHECK-NEXT: }
// CHECK-NEXT: nn.transpose {{.*}} {order = [0, 3, 1, 2]}

// -----

// A tiny result does not pay for a kernel of its own.
func.func @main(%x: !nn.tensor<f32[1, 6, 6, 16]>) -> !nn.tensor<f32[1, 16, 2, 2]> {
  %0 = nn.max_pool %x {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true, window = [5, 5]} : f32[1, 2, 2, 16]
  %1 = nn.transpose %0 {order = [0, 3, 1, 2]} : f32[1, 16, 2, 2]
  func.return %1 : !nn.tensor<f32[1, 16, 2, 2]>
}
// CHECK-LABEL: func.func
// CHECK-NEXT: nn.fused : f32[1, 16, 2, 2]
// CHECK-NEXT: nn.max_pool
// CHECK-NEXT: nn.transpose
