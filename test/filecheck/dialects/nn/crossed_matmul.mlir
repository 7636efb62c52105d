// RUN: nnopt %s | nnopt - | filecheck %s

func.func @main(%x: !nn.tensor<f32[@m, 64]>, %w: !nn.tensor<i16[1, 8, 3, 5, 2]>, %partners: !nn.tensor<i16[1, 8, 5, 2]>, %corrections: !nn.tensor<i32[5]>, %steps: !nn.tensor<f32[5]>) -> !nn.tensor<f32[@m, 5]> {
  %rows = nn.scale_rows %x {crossed = true} : i16[@m, 68]
  %y = nn.crossed_matmul %rows, %w, %partners, %corrections, %steps : f32[@m, 5]
  func.return %y : !nn.tensor<f32[@m, 5]>
}

// CHECK: %rows = nn.scale_rows %x {crossed = true} : i16[@m, 68]
// CHECK: %y = nn.crossed_matmul %rows, %w, %partners, %corrections, %steps : f32[@m, 5]
