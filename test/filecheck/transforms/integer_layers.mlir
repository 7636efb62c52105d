// RUN: xdsl-opt %s --split-input-file -p nnopt-integer-layers | filecheck %s
// RUN: xdsl-opt %s --split-input-file -p 'nnopt-integer-layers{fixed_point=true}' | filecheck %s --check-prefix=FIXED

func.func @conv(%x: !nn.tensor<i8[1, 2, 3]>) -> !nn.tensor<i8[1, 2, 3]> {
  %scale = nn.constant [0.5] : f32[]
  %zero = nn.constant [3] : i8[]
  %real = nn.dequantize %x, %scale, %zero : f32[1, 2, 3]
  %codes = nn.constant [1, -2, 3, 4] : i8[2, 2, 1]
  %scales = nn.constant [0.25, 0.125] : f32[2, 1, 1]
  %w = nn.dequantize %codes, %scales : f32[2, 2, 1]
  %bias = nn.constant [1.0, -1.0] : f32[2]
  %conv = nn.conv %real, %w, %bias {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 3] loc("conv")
  %relu = nn.relu %conv : f32[1, 2, 3]
  %y = nn.quantize %relu, %scale, %zero : i8[1, 2, 3]
  func.return %y : !nn.tensor<i8[1, 2, 3]>
}
// The bias is [8, -16] units, less the zero point times each filter's sum. ReLU sets `low`.
// CHECK-LABEL: @conv(
// CHECK:         %[[BIAS:.*]] = nn.constant [11, -37] : i32[2]
// CHECK-NEXT:    %[[SUMS:.*]] = nn.conv %x, %codes, %[[BIAS]] {fill = 3, {{.*}} widening = true} : i32[1, 2, 3] loc("conv")
// CHECK-NEXT:    %[[M:.*]] = nn.constant [0.25, 0.125] : f32[2, 1]
// CHECK-NEXT:    %y = nn.requantize %[[SUMS]], %[[M]] {to = i8, scale = 0.5, zero_point = 3, low = 3, high = 127}
// FIXED-LABEL: @conv(
// FIXED-NOT:     f32
// FIXED:         nn.constant [1073741824, 1073741824] : i32[2, 1]
// FIXED-NEXT:    nn.constant [32, 33] : i32[2, 1]
// FIXED-NEXT:    nn.requantize

// -----

func.func @sum_and_table(%a: !nn.tensor<i8[4]>, %b: !nn.tensor<i8[4]>) -> !nn.tensor<i8[4]> {
  %half = nn.constant [0.5] : f32[]
  %one = nn.constant [1.0] : f32[]
  %zero = nn.constant [3] : i8[]
  %real_a = nn.dequantize %a, %half, %zero : f32[4]
  %real_b = nn.dequantize %b, %one, %zero : f32[4]
  %sum = nn.add %real_a, %real_b : f32[4]
  %codes = nn.quantize %sum, %one, %zero : i8[4]
  %real = nn.dequantize %codes, %one, %zero : f32[4]
  %gate = nn.tanh %real : f32[4]
  %gated = nn.mul %real, %gate : f32[4]
  %y = nn.quantize %gated, %half, %zero : i8[4]
  func.return %y : !nn.tensor<i8[4]>
}
// CHECK-LABEL: @sum_and_table(
// CHECK-NEXT:    %[[A:.*]] = nn.centre %a {zero_point = 3, factor = 1048576}
// CHECK-NEXT:    %[[B:.*]] = nn.centre %b {zero_point = 3, factor = 2097152}
// CHECK-NEXT:    %[[SUM:.*]] = nn.add %[[A]], %[[B]] : i32[4]
// CHECK:         %codes = nn.requantize %[[SUM]]
// CHECK-NEXT:    %[[TABLE:.*]] = nn.constant "table" : i8[256]
// CHECK-NEXT:    %y = nn.lookup %codes, %[[TABLE]]

// -----

func.func @moves(%x: !nn.tensor<i8[2, 3]>) -> !nn.tensor<f32[4, 2]> {
  %scale = nn.constant [0.5] : f32[]
  %zero = nn.constant [3] : i8[]
  %real = nn.dequantize %x, %scale, %zero : f32[2, 3]
  %turned = nn.transpose %real {order = [1, 0]} : f32[3, 2]
  %padded = nn.pad %turned {pads = [1, 0, 0, 0]} : f32[4, 2]
  func.return %padded : !nn.tensor<f32[4, 2]>
}
// CHECK-LABEL: @moves(
// CHECK-NEXT:    %[[TURNED:.*]] = nn.transpose %x {order = [1, 0]} : i8[3, 2]
// CHECK-NEXT:    %[[PADDED:.*]] = nn.pad %[[TURNED]] {pads = [1, 0, 0, 0], fill = 3} : i8[4, 2]
// CHECK:         nn.dequantize %[[PADDED]]

// -----

func.func @stays_in_float(%x: !nn.tensor<i8[1, 2]>, %plain: !nn.tensor<f32[1, 2]>, %wide: !nn.tensor<i16[1, 2]>) -> (!nn.tensor<f32[1, 2]>, !nn.tensor<f32[1, 2]>, !nn.tensor<f32[1, 2]>, !nn.tensor<i8[1, 2]>) {
  %scale = nn.constant [0.5] : f32[]
  %zero = nn.constant [3] : i8[]
  %codes = nn.constant [1, -2, 3, 4] : i8[2, 2]
  %row_scales = nn.constant [0.25, 0.125] : f32[2, 1]
  %w = nn.dequantize %codes, %scale : f32[2, 2]
  %by_row = nn.dequantize %codes, %row_scales : f32[2, 2]
  %real = nn.dequantize %x, %scale, %zero : f32[1, 2]
  %fine = nn.dequantize %wide, %scale : f32[1, 2]
  %along_sum = nn.matmul %real, %by_row : f32[1, 2]
  %weights_only = nn.matmul %plain, %w : f32[1, 2]
  %sixteen_bits = nn.matmul %fine, %w : f32[1, 2]
  %mixed = nn.add %real, %plain : f32[1, 2]
  %y = nn.quantize %mixed, %scale, %zero : i8[1, 2]
  func.return %along_sum, %weights_only, %sixteen_bits, %y : !nn.tensor<f32[1, 2]>, !nn.tensor<f32[1, 2]>, !nn.tensor<f32[1, 2]>, !nn.tensor<i8[1, 2]>
}
// CHECK-LABEL: @stays_in_float(
// CHECK:         %along_sum = nn.matmul %real, %by_row : f32[1, 2]
// CHECK-NEXT:    %weights_only = nn.matmul %plain, %w : f32[1, 2]
// CHECK-NEXT:    %sixteen_bits = nn.matmul %fine, %w : f32[1, 2]
// CHECK-NEXT:    %mixed = nn.add %real, %plain : f32[1, 2]
// CHECK-NEXT:    %y = nn.quantize %mixed

// -----

func.func @comparisons(%a: !nn.tensor<i8[4]>, %b: !nn.tensor<i8[4]>) -> (!nn.tensor<i1[4]>, !nn.tensor<i1[4]>) {
  %half = nn.constant [0.5] : f32[]
  %one = nn.constant [1.0] : f32[]
  %real_a = nn.dequantize %a, %half : f32[4]
  %real_b = nn.dequantize %b, %half : f32[4]
  %doubled = nn.dequantize %b, %one : f32[4]
  %one_grid = nn.equal %real_a, %real_b : i1[4]
  %two_grids = nn.equal %real_a, %doubled : i1[4]
  func.return %one_grid, %two_grids : !nn.tensor<i1[4]>, !nn.tensor<i1[4]>
}
// CHECK-LABEL: @comparisons(
// CHECK:         %one_grid = nn.equal %a, %b
// CHECK-NEXT:    %two_grids = nn.equal %real_a, %doubled

// -----

// Scales follow their channels through a reshape. Those of blocks would have to be repeated.
func.func @reshaped_weights() -> (!nn.tensor<f32[2, 1, 2]>, !nn.tensor<f32[4]>) {
  %codes = nn.constant [1, -2, 3, 4] : i8[2, 2]
  %scales = nn.constant [0.25, 0.125] : f32[2, 1]
  %w = nn.dequantize %codes, %scales : f32[2, 2]
  %channels = nn.reshape %w {shape = [2, 1, 2]} : f32[2, 1, 2]
  %blocks = nn.reshape %w {shape = [4]} : f32[4]
  func.return %channels, %blocks : !nn.tensor<f32[2, 1, 2]>, !nn.tensor<f32[4]>
}
// CHECK-LABEL: @reshaped_weights(
// CHECK:         nn.constant [0.25, 0.125] : f32[2, 1, 1]
// CHECK-NEXT:    nn.dequantize {{.*}} : f32[2, 1, 2]
// CHECK-NEXT:    nn.reshape %w {shape = [4]} : f32[4]

// -----

func.func @pixels_and_maximum(%x: !nn.tensor<ui8[4]>, %a: !nn.tensor<i8[4]>, %b: !nn.tensor<i8[4]>) -> (!nn.tensor<i8[4]>, !nn.tensor<i8[4]>) {
  %scale = nn.constant [2.0] : f32[]
  %zero = nn.constant [3] : i8[]
  %pixels = nn.cast %x {to = f32} : f32[4]
  %codes = nn.quantize %pixels, %scale, %zero : i8[4]
  %left = nn.dequantize %a, %scale, %zero : f32[4]
  %right = nn.dequantize %b, %scale, %zero : f32[4]
  %larger = nn.max %left, %right : f32[4]
  %y = nn.quantize %larger, %scale, %zero : i8[4]
  func.return %codes, %y : !nn.tensor<i8[4]>, !nn.tensor<i8[4]>
}
// CHECK-LABEL: @pixels_and_maximum(
// CHECK:         nn.requantize
// CHECK-NEXT:    nn.max %a, %b : i8[4]

// -----

func.func @dynamic_length(%scores: !nn.tensor<f32[2, @n]>, %a: !nn.tensor<i8[2, @n]>, %v: !nn.tensor<i8[@n, 3]>) -> (!nn.tensor<f32[2, 3]>, !nn.tensor<f32[2, 3]>) {
  %scale = nn.constant [0.0078125] : f32[]
  %zero = nn.constant [0] : i8[]
  %real_v = nn.dequantize %v, %scale, %zero : f32[@n, 3]
  %shares = nn.softmax %scores {axis = 1} : f32[2, @n]
  %codes = nn.quantize %shares, %scale, %zero : i8[2, @n]
  %real_shares = nn.dequantize %codes, %scale, %zero : f32[2, @n]
  %mix = nn.matmul %real_shares, %real_v : f32[2, 3]
  %real_a = nn.dequantize %a, %scale, %zero : f32[2, @n]
  %any = nn.matmul %real_a, %real_v : f32[2, 3]
  func.return %mix, %any : !nn.tensor<f32[2, 3]>, !nn.tensor<f32[2, 3]>
}
// The rows of a softmax bound a sum of any length. Other codes could overflow it.
// CHECK-LABEL: @dynamic_length(
// CHECK:         nn.matmul %codes, %v {widening = true} : i32[2, 3]
// CHECK:         %any = nn.matmul %real_a, %real_v : f32[2, 3]
