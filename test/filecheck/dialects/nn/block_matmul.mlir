// RUN: nnopt %s | nnopt - | filecheck %s

func.func @main(%x: !nn.tensor<i8[@m, 2, 8]>, %x_scales: !nn.tensor<f32[@m, 2]>, %x_sums: !nn.tensor<f32[@m, 2]>, %codes: !nn.tensor<ui8[3, 2, 4]>, %scales: !nn.tensor<f32[3, 2]>) -> !nn.tensor<f32[@m, 3]> {
  %zero = nn.constant [8] : ui8[]
  %y = nn.block_matmul %x, %x_scales, %x_sums, %codes, %scales, %zero {bits = 4} : f32[@m, 3]
  func.return %y : !nn.tensor<f32[@m, 3]>
}

// CHECK: %y = nn.block_matmul %x, %x_scales, %x_sums, %codes, %scales, %zero {bits = 4} : f32[@m, 3]
