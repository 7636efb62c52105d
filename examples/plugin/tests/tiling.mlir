// RUN: nnopt %s --plugin %S/../tiling.py -O2 --target x86-64-v3 --threads 1 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[8, 5]>, %w: !nn.tensor<f32[5, 32]>, %y: !nn.tensor<f32[100]>) -> (!nn.tensor<f32[8, 32]>, !nn.tensor<f32[100]>) {
  %product = nn.matmul %x, %w : f32[8, 32]
  %relu = nn.relu %y : f32[100]
  func.return %product, %relu : !nn.tensor<f32[8, 32]>, !nn.tensor<f32[100]>
}
// CHECK:      loop.kernel @matmul
// CHECK-NEXT:   scheduled [tile(m, n, 4, 16), unroll(m_in), vectorize(n_in, 8)]
// CHECK-NEXT:   loop.for [m_out < 2, n_out < 2, m_in < 4 unroll, n_in < 16 vector 8]
// The built-in rules take what this one declines.
// CHECK:      loop.kernel @relu
// CHECK-NEXT:   scheduled [split(i0
