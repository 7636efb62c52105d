// RUN: nnopt %s -p fold-requantization | nnopt - | filecheck %s

func.func @main(%x: !nn.tensor<i8[5, 2]>, %y: !nn.tensor<i8[5, 2]>, %sums: !nn.tensor<i32[5, 2]>) -> (!nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>) {
  %w = nn.constant [100, -120, 127, 90] : i8[2, 2]
  %bias = nn.constant [1000, -70] : i32[2]
  %each = nn.constant [1518500250, 1234567891] : i32[2]
  %shifts = nn.constant [36, 38] : i32[2]
  %one = nn.constant [1518500250] : i32[]
  %shift = nn.constant [36] : i32[]

  // After a ReLU, the offset holds the bias, the zero point and the rounding.
  // CHECK:      %[[SUMS:.*]] = nn.matmul %x, %w {widening = true} : i32[5, 2] loc("layer")
  // CHECK-NEXT: %[[OFFSET:.*]] = nn.constant {{.*}} : i32[2]
  // CHECK-NEXT: %[[MULTIPLIER:.*]] = nn.constant {{.*}} : i32[2]
  // CHECK-NEXT: nn.rescale %[[SUMS]], %[[OFFSET]], %[[MULTIPLIER]] {to = i8, left = 12, right = 16, low = -128, high = 127}
  %a = nn.matmul %x, %w, %bias {widening = true} : i32[5, 2] loc("layer")
  %relu = nn.requantize %a, %each, %shifts {to = i8, scale = 0.5, zero_point = -128, low = -128, high = 127, double_rounding = true} : i8[5, 2]

  // Negative halves round the other way, which takes a gap. One multiplier stays one.
  // CHECK:      %[[SUMS:.*]] = nn.matmul %y, %w {widening = true}
  // CHECK-NEXT: %[[OFFSET:.*]] = nn.constant {{.*}} : i32[2]
  // CHECK-NEXT: %[[MULTIPLIER:.*]] = nn.constant {{.*}} : i32[]
  // CHECK-NEXT: %[[GAP:.*]] = nn.constant {{.*}} : i32[]
  // CHECK-NEXT: nn.rescale %[[SUMS]], %[[OFFSET]], %[[MULTIPLIER]], %[[GAP]] {to = i8, left = 12, addend = 229376, right = 16,
  %b = nn.matmul %y, %w, %bias {widening = true} : i32[5, 2]
  %signed = nn.requantize %b, %one, %shift {to = i8, scale = 0.5, zero_point = 3, low = -128, high = 127, double_rounding = true} : i8[5, 2]

  // A sum of bytes needs no zero points taken off.
  // CHECK:      nn.centre %x {factor = 2097152}
  // CHECK:      %[[TOTAL:.*]] = nn.add
  // CHECK:      nn.rescale %[[TOTAL]]
  %first = nn.centre %x {zero_point = 5, factor = 64} : i32[5, 2]
  %second = nn.centre %y {zero_point = -9, factor = 16} : i32[5, 2]
  %c = nn.add %first, %second : i32[5, 2]
  %total = nn.requantize %c, %one, %shift {to = i8, scale = 0.5, zero_point = -128, low = -128, high = 127} : i8[5, 2]

  // Nothing bounds these sums.
  // CHECK:      nn.requantize %sums
  %unknown = nn.requantize %sums, %one, %shift {to = i8, scale = 0.5, zero_point = 0, low = -128, high = 127} : i8[5, 2]

  // These may wrap.
  // CHECK:      %[[SUMS:.*]] = nn.matmul %x, %w, %huge
  // CHECK-NEXT: nn.requantize %[[SUMS]]
  %huge = nn.constant [2147483000, 0] : i32[2]
  %d = nn.matmul %x, %w, %huge {widening = true} : i32[5, 2]
  %wraps = nn.requantize %d, %one, %shift {to = i8, scale = 0.5, zero_point = 0, low = -128, high = 127} : i8[5, 2]
  func.return %relu, %signed, %total, %unknown, %wraps : !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>, !nn.tensor<i8[5, 2]>
}
