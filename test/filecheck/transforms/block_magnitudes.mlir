// RUN: nnopt %s -p 'dot-operands{family=vnni}' | filecheck %s

func.func @main(%x: !nn.tensor<f32[@m, 4]>) -> (!nn.tensor<f32[@m, 1]>, !nn.tensor<f32[1, 4]>, !nn.tensor<f32[@m, 1]>) {
  // CHECK: nn.reduce {{.*}} : i32[@m, 1]
  %sizes = nn.abs %x : f32[@m, 4]
  %by_row = nn.reduce %sizes {kind = max, axes = [1]} : f32[@m, 1]

  // With no rows this is minus infinity, which no magnitude's bits give.
  // CHECK: nn.reduce {{.*}} : f32[1, 4]
  %by_column = nn.reduce %sizes {kind = max, axes = [0]} : f32[1, 4]

  %codes = nn.constant [0, 1, 2, 3] : ui8[1, 1, 4]
  %scale = nn.constant [1.0] : f32[]
  %zero = nn.constant [128] : ui8[]
  %y = nn.packed_matmul %x, %codes, %scale, %zero {bits = 8} : f32[@m, 1]
  func.return %by_row, %by_column, %y : !nn.tensor<f32[@m, 1]>, !nn.tensor<f32[1, 4]>, !nn.tensor<f32[@m, 1]>
}
