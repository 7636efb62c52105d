// RUN: nnopt %s -p dot-operands --target x86-64-v3 | filecheck %s

func.func @main(%q: !nn.tensor<i8[@m, 2, 8]>, %steps: !nn.tensor<f32[@m, 2, 1]>, %ids: !nn.tensor<i64[@m]>) -> (!nn.tensor<f32[@m, 2]>, !nn.tensor<ui8[@m, 2, 4]>, !nn.tensor<f32[2, @m]>) {
  %codes = nn.constant [16, 50, 84, 118, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255] : ui8[2, 2, 4]
  %scales = nn.constant [1.0, 2.0, 3.0, 4.0] : f32[2, 2]
  %zero = nn.constant [8] : ui8[]

  // A lookup of rows reads the product's reordered weights, so the original ones go.
  // CHECK-NOT: nn.constant [16, 50
  // CHECK: %[[MOVED:.*]] = nn.constant [64, 81, 98, 115,
  // CHECK: nn.gather %[[MOVED]], %ids {axis = 0}
  %0 = nn.gather %codes, %ids {axis = 0} : ui8[@m, 2, 4]

  // A lookup along another axis stays as it is.
  // CHECK: nn.gather %scales, %ids {axis = 1}
  %1 = nn.gather %scales, %ids {axis = 1} : f32[2, @m]

  // CHECK: nn.block_matmul {{.*}}%[[MOVED]]
  %2 = nn.dequantize %q, %steps : f32[@m, 2, 8]
  %3 = nn.reshape %2 {shape = [@m, 16]} : f32[@m, 16]
  %4 = nn.packed_matmul %3, %codes, %scales, %zero {bits = 4} : f32[@m, 2]
  func.return %4, %0, %1 : !nn.tensor<f32[@m, 2]>, !nn.tensor<ui8[@m, 2, 4]>, !nn.tensor<f32[2, @m]>
}
