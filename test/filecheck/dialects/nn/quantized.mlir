// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s --emit loop | nnopt - | filecheck %s --check-prefix=LOOP

func.func @main(%x: !nn.tensor<f32[@n, 8]>, %table: !nn.tensor<i8[256]>, %packed: !nn.tensor<ui8[2, 1, 4]>) -> (!nn.tensor<f32[@n, 2]>, !nn.tensor<ui8[@n, 8]>) {
  %scale = nn.constant [0.5] : f32[]
  %zero = nn.constant [-3] : i8[]
  %codes = nn.quantize %x, %scale, %zero : i8[@n, 8]
  %sums = nn.centre %codes {zero_point = -3, factor = 100} : i32[@n, 8]
  %floating = nn.requantize %sums, %scale {to = i8, scale = 0.25, zero_point = 1, low = 1, high = 127} : i8[@n, 8]
  %multiplier = nn.constant [1073741824] : i32[]
  %shift = nn.constant [35] : i32[]
  %fixed = nn.requantize %sums, %multiplier, %shift {to = ui8, scale = 0.25, zero_point = 128, low = 0, high = 255, least_shift = 33, double_rounding = true} : ui8[@n, 8]
  %entries = nn.lookup %floating, %table {scale = 0.5, zero_point = -3} : i8[@n, 8]
  %real = nn.dequantize %entries, %scale, %zero : f32[@n, 8]
  %middle = nn.constant [8.0] : f32[]
  %product = nn.packed_matmul %real, %packed, %scale, %middle {bits = 4} : f32[@n, 2]
  func.return %product, %fixed : !nn.tensor<f32[@n, 2]>, !nn.tensor<ui8[@n, 8]>
}

// CHECK:      %codes = nn.quantize %x, %scale, %zero : i8[@n, 8]
// CHECK-NEXT: %sums = nn.centre %codes {zero_point = -3, factor = 100} : i32[@n, 8]
// CHECK-NEXT: %floating = nn.requantize %sums, %scale {to = i8, scale = 0.25, zero_point = 1, low = 1, high = 127} : i8[@n, 8]
// CHECK:      %fixed = nn.requantize %sums, %multiplier, %shift {to = ui8, scale = 0.25, zero_point = 128, low = 0, high = 255, least_shift = 33, double_rounding = true} : ui8[@n, 8]
// CHECK-NEXT: %entries = nn.lookup %floating, %table {scale = 0.5, zero_point = -3} : i8[@n, 8]
// CHECK-NEXT: %real = nn.dequantize %entries, %scale, %zero : f32[@n, 8]
// CHECK:      %product = nn.packed_matmul %real, %packed, %scale, %middle {bits = 4} : f32[@n, 2]

// A fixed-point multiplier needs no float.
// LOOP-LABEL: loop.kernel @requantize_v2(
// LOOP-NOT:     f32
// LOOP:         loop.store
