// RUN: nnopt %s -O2 --target x86-64-v3 --threads 2 --emit loop --split-input-file | filecheck %s

// A softmax down the columns runs its lanes across them, and each lane gets its own scratch.
// CHECK-LABEL: loop.kernel @softmax
// CHECK:         privatize(lane)
// CHECK:         loop.alloc : f32[100, 32]
func.func @main(%x: !nn.tensor<f32[100, 512]>) -> !nn.tensor<f32[100, 512]> {
  %y = nn.softmax %x {axis = 0} : f32[100, 512]
  func.return %y : !nn.tensor<f32[100, 512]>
}

// -----

// Along the rows, the lanes stay inside each one.
// CHECK-LABEL: loop.kernel @softmax
// CHECK-NOT:     privatize
// CHECK:         loop.alloc : f32[512]
func.func @main(%x: !nn.tensor<f32[100, 512]>) -> !nn.tensor<f32[100, 512]> {
  %y = nn.softmax %x {axis = 1} : f32[100, 512]
  func.return %y : !nn.tensor<f32[100, 512]>
}

// -----

// One long sum is cut into slices for the threads.
// CHECK-LABEL: loop.kernel @reduce_sum
// CHECK:         loop.for [slice < 8 parallel]
// CHECK:         loop.reduce add [slice_sum < 8]
func.func @main(%x: !nn.tensor<f32[512, 512]>) -> !nn.tensor<f32[1, 1]> {
  %y = nn.reduce %x {kind = sum, axes = [0, 1]} : f32[1, 1]
  func.return %y : !nn.tensor<f32[1, 1]>
}
