// RUN: nnopt %s -O2 --target x86-64-v3 --emit loop --split-input-file | filecheck %s

// While the exponentials are computed, the next row of the input and this row of the result arrive.
// CHECK-LABEL: loop.kernel @softmax
// CHECK:         loop.prefetch %x at [{{.*}}1000]
// CHECK:         loop.prefetch %out
// CHECK:         loop.compute exp
// CHECK-NOT:     loop.prefetch
func.func @main(%x: !nn.tensor<f32[100, 1000]>) -> !nn.tensor<f32[100, 1000]> {
  %y = nn.softmax %x {axis = 1} : f32[100, 1000]
  func.return %y : !nn.tensor<f32[100, 1000]>
}

// -----

// Short rows are left to the processor.
// CHECK-LABEL: loop.kernel @softmax
// CHECK-NOT:     prefetch
func.func @main(%x: !nn.tensor<f32[100, 128]>) -> !nn.tensor<f32[100, 128]> {
  %y = nn.softmax %x {axis = 1} : f32[100, 128]
  func.return %y : !nn.tensor<f32[100, 128]>
}
