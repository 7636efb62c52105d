// RUN: nnopt %s | nnopt - | filecheck %s

func.func @main(%sums: !nn.tensor<i32[@n, 2]>, %offset: !nn.tensor<i32[2]>, %multiplier: !nn.tensor<i32[2]>) -> !nn.tensor<i8[@n, 2]> {
  %y = nn.rescale %sums, %offset, %multiplier {to = i8, left = 12, addend = 5, right = 16, low = -128, high = 127} : i8[@n, 2]
  func.return %y : !nn.tensor<i8[@n, 2]>
}

// CHECK: %y = nn.rescale %sums, %offset, %multiplier {to = i8, left = 12, addend = 5, right = 16, low = -128, high = 127} : i8[@n, 2]
