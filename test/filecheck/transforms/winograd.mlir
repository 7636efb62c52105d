// RUN: python %S/../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p winograd | filecheck %s
// RUN: nnopt %t.mlir -O2 | filecheck %s --check-prefix=O2

func.func @main(%large: !nn.tensor<f32[1, 30, 30, 64]>, %small: !nn.tensor<f32[1, 6, 6, 256]>, %rgb: !nn.tensor<f32[1, 64, 64, 3]>, %given: !nn.tensor<f32[64, 64, 3, 3]>) -> (!nn.tensor<f32[1, 30, 30, 64]>, !nn.tensor<f32[1, 6, 6, 256]>, !nn.tensor<f32[1, 64, 64, 64]>, !nn.tensor<f32[1, 15, 15, 64]>, !nn.tensor<f32[1, 30, 30, 64]>) {
  %w = nn.constant "w" : f32[64, 64, 3, 3]
  %b = nn.constant "b" : f32[64]
  %wide = nn.constant "wide" : f32[256, 256, 3, 3]
  %stem = nn.constant "stem" : f32[64, 3, 3, 3]
  %0 = nn.conv %large, %w, %b {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 30, 30, 64] loc("first")
  %1 = nn.conv %small, %wide {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 6, 6, 256]
  %2 = nn.conv %rgb, %stem {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 64, 64, 64]
  %3 = nn.conv %large, %w {strides = [2, 2], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 15, 15, 64]
  %4 = nn.conv %large, %given {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 30, 30, 64]
  func.return %0, %1, %2, %3, %4 : !nn.tensor<f32[1, 30, 30, 64]>, !nn.tensor<f32[1, 6, 6, 256]>, !nn.tensor<f32[1, 64, 64, 64]>, !nn.tensor<f32[1, 15, 15, 64]>, !nn.tensor<f32[1, 30, 30, 64]>
}

// Many tiles share each weight, so the larger tile wins. A check of the input picks the algorithm.
// CHECK:      %[[ENERGY:.*]] = nn.block_energy %large, %{{.*}} {starts = [1, 1], counts = [17, 17]}
// CHECK-NEXT: %[[FLOOR:.*]] = nn.block_floor %[[ENERGY]], %large, %{{.*}} {gain = 0.25,
// CHECK-NEXT: %[[SAFE:.*]] = nn.range_check %[[ENERGY]], %[[FLOOR]] {window = 3, ratio = 256.0,
// CHECK-NEXT: nn.if (%[[SAFE]]) {
// CHECK-NEXT: nn.winograd_input %large {pads = [1, 1, 1, 1], tile = 4} : f32[1, 8, 8, 6, 6, 64] loc("first")
// CHECK:      nn.constant "w.winograd" : f32[6, 6, 1, 1, 64, 64]
// CHECK:      nn.matmul {{.*}} : f32[6, 6, 1, 8, 8, 64] loc("first")
// CHECK:      nn.winograd_output %{{.*}} {sizes = [30, 30], tile = 4} : f32[1, 30, 30, 64] loc("first")
// CHECK-NEXT: nn.add %{{.*}}, %b
// CHECK-NEXT: nn.yield
// CHECK-NEXT: } {
// CHECK-NEXT: nn.conv %large, %w, %b

// With few tiles, fetching the weights decides.
// CHECK:      nn.winograd_input %small {{.*}}tile = 2}

// Three channels do not pay for the transforms. Strides and weights given at run time rule it out.
// CHECK:      nn.conv %rgb, %stem
// CHECK-NEXT: nn.conv %large, %w {strides = [2, 2]
// CHECK-NEXT: nn.conv %large, %given

// O2-NOT: winograd
