// RUN: python %S/../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p winograd | filecheck %s
// RUN: nnopt %t.mlir -p winograd,fuse --emit loop | nnopt - | filecheck %s --check-prefix=LOOP

func.func @main(%x: !nn.tensor<f32[1, 30, 30, 64]>) -> (!nn.tensor<f32[1, 30, 30, 64]>, !nn.tensor<f32[1, 30, 30, 64]>) {
  %w = nn.constant "w" : f32[64, 64, 3, 3]
  %0 = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 30, 30, 64]
  %1 = nn.add %0, %x : f32[1, 30, 30, 64]
  %2 = nn.relu %1 : f32[1, 30, 30, 64]
  %3 = nn.conv %2, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 30, 30, 64]
  %4 = nn.sqrt %3 : f32[1, 30, 30, 64]
  func.return %2, %4 : !nn.tensor<f32[1, 30, 30, 64]>, !nn.tensor<f32[1, 30, 30, 64]>
}

// The ops that fuse with the layer go into both arms.
// CHECK:      nn.winograd_output
// CHECK-NEXT: nn.add %{{.*}}, %x
// CHECK-NEXT: nn.relu
// CHECK-NEXT: nn.yield
// CHECK-NEXT: } {
// CHECK-NEXT: nn.conv %x, %w
// CHECK-NEXT: nn.add %{{.*}}, %x
// CHECK-NEXT: nn.relu
// CHECK-NEXT: nn.yield
// CHECK-NEXT: }

// A square root magnifies the rounding of a small sum, so its layer stays direct.
// CHECK-NEXT: nn.conv
// CHECK-NEXT: nn.sqrt

// Both arms write the result in place.
// LOOP:     loop.if
// LOOP-NOT: loop.copy
