// RUN: nnopt %s --plugin %S/../swish.py -p fuse --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[4, 8]>, %w: !nn.tensor<f32[8, 16]>) -> !nn.tensor<f32[4, 16]> {
  %product = nn.matmul %x, %w : f32[4, 16]
  %y = example.swish %product {beta = 1.5} : f32[4, 16]
  func.return %y : !nn.tensor<f32[4, 16]>
}
// The op is the product's epilogue, in the one kernel.
// CHECK:     loop.kernel
// CHECK:       loop.reduce add
// CHECK:       loop.compute exp
// CHECK:       loop.compute div
// CHECK-NOT: loop.kernel
