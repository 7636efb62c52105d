// RUN: nnopt %s -p fold-requantization | filecheck %s

func.func @main(%x: !nn.tensor<i8[5, 9]>, %y: !nn.tensor<i8[5, 9]>) -> (!nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>) {
  %zeros = nn.constant [100, 0, -120, 0, 127, 0, 90, 0, 5, 0, -7, 0, 33, 0, 81, 0, -64, 0] : i8[9, 2]
  %faint = nn.constant [100, 1, -120, 1, 127, 1, 90, 1, 5, 1, -7, 1, 33, 1, 81, 1, -64, 1] : i8[9, 2]
  %each = nn.constant [1518500250, 1234567891] : i32[2]
  %shifts = nn.constant [38, 60] : i32[2]

  // The second filter has one result. If it is all zero, the layers still share their weights.
  // CHECK: %[[A:.*]] = nn.matmul %x, %zeros
  // CHECK: nn.rescale %[[A]]
  // CHECK: %[[B:.*]] = nn.matmul %y, %zeros
  // CHECK: nn.rescale %[[B]]
  %a = nn.matmul %x, %zeros {widening = true} : i32[5, 2]
  %first = nn.requantize %a, %each, %shifts {to = i8, scale = 0.5, zero_point = 3, low = -128, high = 127} : i8[5, 2]
  %b = nn.matmul %y, %zeros {widening = true} : i32[5, 2]
  %second = nn.requantize %b, %each, %shifts {to = i8, scale = 0.5, zero_point = 3, low = -128, high = 127} : i8[5, 2]

  // Otherwise each would need a copy with zeros in it.
  // CHECK:      nn.matmul %x, %faint
  // CHECK-NEXT: nn.requantize
  // CHECK-NEXT: nn.matmul %y, %faint
  // CHECK-NEXT: nn.requantize
  %c = nn.matmul %x, %faint {widening = true} : i32[5, 2]
  %third = nn.requantize %c, %each, %shifts {to = i8, scale = 0.5, zero_point = 3, low = -128, high = 127} : i8[5, 2]
  %d = nn.matmul %y, %faint {widening = true} : i32[5, 2]
  %fourth = nn.requantize %d, %each, %shifts {to = i8, scale = 0.5, zero_point = 3, low = -128, high = 127} : i8[5, 2]
  func.return %first, %second, %third, %fourth : !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>
}
