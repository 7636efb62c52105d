// RUN: nnopt %s | filecheck %s
// RUN: nnopt %s --mlir-print-op-generic | nnopt - | filecheck %s
// RUN: nnopt %s -O2 --emit loop | filecheck %s --check-prefix LOOP

func.func @main(%a: !nn.tensor<f32[@n, 64]>, %b: !nn.tensor<f32[64, 64]>) -> !nn.tensor<f32[@n, 64]> {
  %0 = nn.generic (%a, %b) : f32[@n, 64] {
  ^bb0(%x: !loop.buffer<f32[@n, 64]>, %w: !loop.buffer<f32[64, 64]>):
    %sum = loop.reduce add [k < 64] : f32 {
      %1 = loop.load %x[i0, k]
      %2 = loop.load %w[k, i1]
      %3 = loop.compute mul %1, %2 : f32
      loop.yield %3
    }
    loop.yield %sum
  } loc("product")
  %4 = nn.relu %0 : f32[@n, 64]
  func.return %4 : !nn.tensor<f32[@n, 64]>
}

// CHECK:      nn.generic (%a, %b) : f32[@n, 64] {
// CHECK-NEXT: ^bb0(%x: !loop.buffer<f32[@n, 64]>, %w: !loop.buffer<f32[64, 64]>):
// CHECK-NEXT:   %sum = loop.reduce add [k < 64] : f32 {
// CHECK-NEXT:     loop.load %x[i0, k]
// CHECK:        loop.yield %sum
// CHECK-NEXT: } loc("product")

// Without being raised, it takes an epilogue and gets a product's register tile.
// LOOP:     loop.kernel @generic_relu(
// LOOP:     scheduled [{{.*}}unroll(row){{.*}}vectorize(lane
// LOOP-NOT: loop.kernel
