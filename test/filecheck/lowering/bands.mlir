// RUN: python %S/../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p winograd,fuse,chain --target x86-64-v3 --threads 2 --emit loop | nnopt - | filecheck %s
// RUN: nnopt %t.mlir --dim h=16 -p winograd,fuse,chain --target x86-64-v3 --threads 2 --emit loop | filecheck %s --check-prefix=SMALL

func.func @main(%x: !nn.tensor<f32[1, @h, 64, 64]>) -> !nn.tensor<f32[1, @h, 64, 64]> {
  %w = nn.constant "w" : f32[64, 64, 3, 3]
  %0 = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, @h, 64, 64]
  func.return %0 : !nn.tensor<f32[1, @h, 64, 64]>
}

// The height has no bound, so the three kernels run on one band of rows at a time.
// CHECK:      loop.repeat %[[BAND:[0-9]+]] <
// CHECK-NEXT:   loop.bind %[[BAND]] as @"#band1"
// CHECK-NEXT:   loop.alloc
// CHECK-NEXT:   loop.call @conv3x3_winograd_input
// CHECK:        loop.call @conv3x3_winograd_matmul
// CHECK:        loop.call @conv3x3_winograd_output

// An image that fits in one band needs no loop.
// SMALL-NOT: loop.repeat
