// RUN: xdsl-opt %s --split-input-file -p nnopt-fold | filecheck %s

func.func @constants(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2]> {
  %a = nn.constant [1.0, -2.0] : f32[2]
  %b = nn.constant [3.0, 0.5] : f32[2]
  %product = nn.mul %a, %b : f32[2]
  %sum = nn.add %x, %product : f32[2]
  func.return %sum : !nn.tensor<f32[2]>
}
// CHECK-LABEL: @constants(
// CHECK-NEXT:   %product = nn.constant [3.0, -1.0] : f32[2]
// CHECK-NEXT:   %sum = nn.add %x, %product : f32[2]
// CHECK-NEXT:   func.return %sum :

// -----

// Folding this would add four megabytes to the model.
func.func @large_result_stays() -> !nn.tensor<f32[1024, 1024]> {
  %one = nn.constant [1.0] : f32[]
  %wide = nn.broadcast %one {shape = [1024, 1024]} : f32[1024, 1024]
  func.return %wide : !nn.tensor<f32[1024, 1024]>
}
// CHECK-LABEL: @large_result_stays(
// CHECK-NEXT:   %one = nn.constant [1.0] : f32[]
// CHECK-NEXT:   %wide = nn.broadcast %one {shape = [1024, 1024]} : f32[1024, 1024]
// CHECK-NEXT:   func.return %wide :

// -----

func.func @shape_arithmetic(%x: !nn.tensor<f32[@n, 6]>) -> (!nn.tensor<i64[1]>, !nn.tensor<i64[]>) {
  %shape = nn.sizes {values = [@n, 6], shape = [2]} : i64[2]
  %count = nn.reduce %shape {kind = product, axes = [0]} : i64[1]
  %last = nn.constant [-1] : i64[]
  %width = nn.gather %shape, %last {axis = 0} : i64[]
  func.return %count, %width : !nn.tensor<i64[1]>, !nn.tensor<i64[]>
}
// CHECK-LABEL: @shape_arithmetic(
// CHECK-NEXT:   %count = nn.sizes {values = [6 * @n], shape = [1]} : i64[1]
// CHECK-NEXT:   %width = nn.constant [6] : i64[]
// CHECK-NEXT:   func.return %count, %width :

// -----

// Integer division rounds towards zero, which the index algebra can say only of a positive size.
func.func @size_of_unknown_sign_stays(%x: !nn.tensor<f32[@n]>) -> !nn.tensor<i64[1]> {
  %size = nn.sizes {values = [@n - 5], shape = [1]} : i64[1]
  %two = nn.constant [2] : i64[1]
  %half = nn.div %size, %two : i64[1]
  func.return %half : !nn.tensor<i64[1]>
}
// CHECK-LABEL: @size_of_unknown_sign_stays(
// CHECK-NEXT:   %size = nn.sizes {values = [@n - 5], shape = [1]} : i64[1]
// CHECK-NEXT:   %two = nn.constant [2] : i64[1]
// CHECK-NEXT:   %half = nn.div %size, %two : i64[1]
// CHECK-NEXT:   func.return %half :

// -----

func.func @batch_norm_into_conv(%x: !nn.tensor<f32[1, 1, 4]>) -> !nn.tensor<f32[1, 2, 4]> {
  %w = nn.constant [1.0, -3.0] : f32[2, 1, 1]
  %scale = nn.constant [4.0, -1.0] : f32[2]
  %bias = nn.constant [0.5, 0.0] : f32[2]
  %mean = nn.constant [1.0, -2.0] : f32[2]
  %variance = nn.constant [3.0, 15.0] : f32[2]
  %conv = nn.conv %x, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 4] loc("conv")
  %norm = nn.batch_norm %conv, %scale, %bias, %mean, %variance {axis = 1, epsilon = 1.0} : f32[1, 2, 4] loc("norm")
  func.return %norm : !nn.tensor<f32[1, 2, 4]>
}
// CHECK-LABEL: @batch_norm_into_conv(
// CHECK-NEXT:   %0 = nn.constant [2.0, 0.75] : f32[2, 1, 1]
// CHECK-NEXT:   %1 = nn.constant [-1.5, -0.5] : f32[2]
// CHECK-NEXT:   %norm = nn.conv %x, %0, %1 {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 4] loc(fused["conv", "norm"])
// CHECK-NEXT:   func.return %norm :

// -----

func.func @batch_norm_with_a_given_mean_stays(%x: !nn.tensor<f32[1, 2]>, %mean: !nn.tensor<f32[2]>) -> !nn.tensor<f32[1, 2]> {
  %c = nn.constant [4.0, 1.0] : f32[2]
  %norm = nn.batch_norm %x, %c, %c, %mean, %c {axis = 1, epsilon = 1.0} : f32[1, 2]
  func.return %norm : !nn.tensor<f32[1, 2]>
}
// CHECK-LABEL: @batch_norm_with_a_given_mean_stays(
// CHECK-NEXT:   %c = nn.constant [4.0, 1.0] : f32[2]
// CHECK-NEXT:   %norm = nn.batch_norm %x, %c, %c, %mean, %c {axis = 1, epsilon = 1.0} : f32[1, 2]
// CHECK-NEXT:   func.return %norm :

// -----

func.func @scale_and_shift_into_matmul(%x: !nn.tensor<f32[3, 1]>) -> !nn.tensor<f32[3, 2]> {
  %w = nn.constant [1.0, -3.0] : f32[1, 2]
  %s = nn.constant [2.0, -4.0] : f32[2]
  %product = nn.matmul %x, %w : f32[3, 2] loc("dense")
  %shifted = nn.sub %product, %s : f32[3, 2] loc("shift")
  %scaled = nn.div %shifted, %s : f32[3, 2] loc("scale")
  func.return %scaled : !nn.tensor<f32[3, 2]>
}
// CHECK-LABEL: @scale_and_shift_into_matmul(
// CHECK-NEXT:   %0 = nn.constant [0.5, 0.75] : f32[1, 2]
// CHECK-NEXT:   %1 = nn.constant [-1.0, -1.0] : f32[2]
// CHECK-NEXT:   %scaled = nn.matmul %x, %0, %1 : f32[3, 2] loc(fused["dense", "shift", "scale"])
// CHECK-NEXT:   func.return %scaled :

// -----

// The constant has as many elements as there are channels, but varies along the width.
func.func @scale_and_shift_along_space_stay(%x: !nn.tensor<f32[1, 1, 2]>) -> (!nn.tensor<f32[1, 2, 2]>, !nn.tensor<f32[1, 2, 2]>) {
  %w = nn.constant [1.0, -3.0] : f32[2, 1, 1]
  %s = nn.constant [2.0, -4.0] : f32[2]
  %first = nn.conv %x, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 2]
  %scaled = nn.mul %first, %s : f32[1, 2, 2]
  %second = nn.conv %x, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 2]
  %shifted = nn.add %second, %s : f32[1, 2, 2]
  func.return %scaled, %shifted : !nn.tensor<f32[1, 2, 2]>, !nn.tensor<f32[1, 2, 2]>
}
// CHECK-LABEL: @scale_and_shift_along_space_stay(
// CHECK-NEXT:   %w = nn.constant [1.0, -3.0] : f32[2, 1, 1]
// CHECK-NEXT:   %s = nn.constant [2.0, -4.0] : f32[2]
// CHECK-NEXT:   %first = nn.conv %x, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 2]
// CHECK-NEXT:   %scaled = nn.mul %first, %s : f32[1, 2, 2]
// CHECK-NEXT:   %second = nn.conv %x, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 2]
// CHECK-NEXT:   %shifted = nn.add %second, %s : f32[1, 2, 2]
// CHECK-NEXT:   func.return %scaled, %shifted :

// -----

func.func @layer_with_two_uses_stays(%x: !nn.tensor<f32[3, 1]>) -> (!nn.tensor<f32[3, 2]>, !nn.tensor<f32[3, 2]>) {
  %w = nn.constant [1.0, -3.0] : f32[1, 2]
  %s = nn.constant [2.0, -4.0] : f32[2]
  %product = nn.matmul %x, %w : f32[3, 2]
  %scaled = nn.mul %product, %s : f32[3, 2]
  %shifted = nn.add %product, %s : f32[3, 2]
  func.return %scaled, %shifted : !nn.tensor<f32[3, 2]>, !nn.tensor<f32[3, 2]>
}
// CHECK-LABEL: @layer_with_two_uses_stays(
// CHECK-NEXT:   %w = nn.constant [1.0, -3.0] : f32[1, 2]
// CHECK-NEXT:   %s = nn.constant [2.0, -4.0] : f32[2]
// CHECK-NEXT:   %product = nn.matmul %x, %w : f32[3, 2]
// CHECK-NEXT:   %scaled = nn.mul %product, %s : f32[3, 2]
// CHECK-NEXT:   %shifted = nn.add %product, %s : f32[3, 2]
// CHECK-NEXT:   func.return %scaled, %shifted :

// -----

func.func @layer_as_divisor_or_subtrahend_stays(%x: !nn.tensor<f32[3, 1]>) -> (!nn.tensor<f32[3, 2]>, !nn.tensor<f32[3, 2]>) {
  %w = nn.constant [1.0, -3.0] : f32[1, 2]
  %s = nn.constant [2.0, -4.0] : f32[2]
  %first = nn.matmul %x, %w : f32[3, 2]
  %quotient = nn.div %s, %first : f32[3, 2]
  %second = nn.matmul %x, %w : f32[3, 2]
  %difference = nn.sub %s, %second : f32[3, 2]
  func.return %quotient, %difference : !nn.tensor<f32[3, 2]>, !nn.tensor<f32[3, 2]>
}
// CHECK-LABEL: @layer_as_divisor_or_subtrahend_stays(
// CHECK-NEXT:   %w = nn.constant [1.0, -3.0] : f32[1, 2]
// CHECK-NEXT:   %s = nn.constant [2.0, -4.0] : f32[2]
// CHECK-NEXT:   %first = nn.matmul %x, %w : f32[3, 2]
// CHECK-NEXT:   %quotient = nn.div %s, %first : f32[3, 2]
// CHECK-NEXT:   %second = nn.matmul %x, %w : f32[3, 2]
// CHECK-NEXT:   %difference = nn.sub %s, %second : f32[3, 2]
// CHECK-NEXT:   func.return %quotient, %difference :

// -----

func.func @division_by_zero_stays(%x: !nn.tensor<f32[3, 1]>) -> !nn.tensor<f32[3, 2]> {
  %w = nn.constant [1.0, -3.0] : f32[1, 2]
  %s = nn.constant [2.0, 0.0] : f32[2]
  %product = nn.matmul %x, %w : f32[3, 2]
  %scaled = nn.div %product, %s : f32[3, 2]
  func.return %scaled : !nn.tensor<f32[3, 2]>
}
// CHECK-LABEL: @division_by_zero_stays(
// CHECK-NEXT:   %w = nn.constant [1.0, -3.0] : f32[1, 2]
// CHECK-NEXT:   %s = nn.constant [2.0, 0.0] : f32[2]
// CHECK-NEXT:   %product = nn.matmul %x, %w : f32[3, 2]
// CHECK-NEXT:   %scaled = nn.div %product, %s : f32[3, 2]
// CHECK-NEXT:   func.return %scaled :

// -----

func.func @scale_moves_to_smaller_factor(%q: !nn.tensor<f32[3, 4]>, %k: !nn.tensor<f32[4, 5]>) -> !nn.tensor<f32[3, 5]> {
  %s = nn.constant [0.5] : f32[]
  %scaled = nn.mul %k, %s : f32[4, 5]
  %scores = nn.matmul %q, %scaled : f32[3, 5]
  func.return %scores : !nn.tensor<f32[3, 5]>
}
// CHECK-LABEL: @scale_moves_to_smaller_factor(
// CHECK-NEXT:   %[[SCALE:.*]] = nn.constant [0.5] : f32[]
// CHECK-NEXT:   %[[SCALED:.*]] = nn.mul %q, %[[SCALE]] : f32[3, 4]
// CHECK-NEXT:   nn.matmul %[[SCALED]], %k : f32[3, 5]

// -----

func.func @scale_passes_a_view(%x: !nn.tensor<f32[3, 1]>) -> (!nn.tensor<f32[2, 3]>, !nn.tensor<f32[1, 3]>) {
  %w = nn.constant [1.0, -3.0] : f32[1, 2]
  %s = nn.constant [0.5] : f32[]
  %product = nn.matmul %x, %w : f32[3, 2]
  %turned = nn.transpose %product {order = [1, 0]} : f32[2, 3]
  %scaled = nn.mul %turned, %s : f32[2, 3]
  %row = nn.transpose %x {order = [1, 0]} : f32[1, 3]
  %no_layer = nn.mul %row, %s : f32[1, 3]
  func.return %scaled, %no_layer : !nn.tensor<f32[2, 3]>, !nn.tensor<f32[1, 3]>
}
// CHECK-LABEL: @scale_passes_a_view(
// CHECK:        nn.constant [0.5, -1.5] : f32[1, 2]
// CHECK-NEXT:   nn.matmul
// CHECK-NEXT:   nn.transpose
// CHECK-NEXT:   %row = nn.transpose
// CHECK-NEXT:   %no_layer = nn.mul %row, %s

// -----

func.func @tiny_scale_stays(%q: !nn.tensor<f32[3, 4]>, %k: !nn.tensor<f32[4, 5]>) -> !nn.tensor<f32[3, 5]> {
  %s = nn.constant [1.0e-20] : f32[]
  %scaled = nn.mul %k, %s : f32[4, 5]
  %scores = nn.matmul %q, %scaled : f32[3, 5]
  func.return %scores : !nn.tensor<f32[3, 5]>
}
// CHECK-LABEL: @tiny_scale_stays(
// CHECK:        %scores = nn.matmul %q, %scaled

// -----

func.func @only_a_product_is_divided_by_multiplying(%q: !nn.tensor<f32[4, 4]>) -> (!nn.tensor<f32[4, 4]>, !nn.tensor<f32[4, 4]>) {
  %s = nn.constant [8.0] : f32[]
  %product = nn.matmul %q, %q : f32[4, 4]
  %scores = nn.div %product, %s : f32[4, 4]
  %plain = nn.div %q, %s : f32[4, 4]
  func.return %scores, %plain : !nn.tensor<f32[4, 4]>, !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @only_a_product_is_divided_by_multiplying(
// CHECK:        %[[INVERSE:.*]] = nn.constant [0.125] : f32[]
// CHECK-NEXT:   nn.mul %product, %[[INVERSE]]
// CHECK-NEXT:   %plain = nn.div %q, %s

// -----

func.func @run_time_statistics_stay(%x: !nn.tensor<f32[1, 1, 4]>) -> !nn.tensor<f32[1, 2, 4]> {
  %w = nn.constant [1.0, -3.0] : f32[2, 1, 1]
  %c = nn.constant [4.0, 1.0] : f32[2]
  %none = nn.constant [] : f32[0]
  %conv = nn.conv %x, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 4]
  %empty = nn.batch_norm %conv, %c, %c, %none, %none {axis = 1, epsilon = 1.0} : f32[1, 2, 4]
  %absent = nn.batch_norm %empty, %c, %c {axis = 1, epsilon = 1.0} : f32[1, 2, 4]
  func.return %absent : !nn.tensor<f32[1, 2, 4]>
}
// CHECK-LABEL: @run_time_statistics_stay(
// CHECK:        %conv = nn.conv %x, %w {
// CHECK-NEXT:   %empty = nn.batch_norm %conv, %c, %c, %none, %none {
// CHECK-NEXT:   %absent = nn.batch_norm %empty, %c, %c {
// CHECK-NEXT:   func.return %absent :

// -----

func.func @bias_through_a_reshape(%x: !nn.tensor<f32[3, 1]>) -> !nn.tensor<f32[3, 2, 2]> {
  %w = nn.constant [1.0, -3.0, 2.0, 5.0] : f32[1, 4]
  %s = nn.constant [2.0, -4.0] : f32[2, 1]
  %product = nn.matmul %x, %w : f32[3, 4]
  %heads = nn.reshape %product {shape = [3, 2, 2]} : f32[3, 2, 2]
  %sum = nn.add %heads, %s : f32[3, 2, 2]
  func.return %sum : !nn.tensor<f32[3, 2, 2]>
}
// CHECK-LABEL: @bias_through_a_reshape(
// CHECK:        nn.constant [2.0, 2.0, -4.0, -4.0] : f32[4]
// CHECK-NEXT:   nn.matmul %x, %w, %{{.*}} : f32[3, 4]
// CHECK-NEXT:   %sum = nn.reshape

// -----

func.func @a_reshape_that_mixes_rows_and_channels(%x: !nn.tensor<f32[3, 1]>) -> !nn.tensor<f32[4, 3]> {
  %w = nn.constant [1.0, -3.0, 2.0, 5.0] : f32[1, 4]
  %s = nn.constant [2.0, -4.0, 1.0] : f32[3]
  %product = nn.matmul %x, %w : f32[3, 4]
  %mixed = nn.reshape %product {shape = [4, 3]} : f32[4, 3]
  %sum = nn.add %mixed, %s : f32[4, 3]
  func.return %sum : !nn.tensor<f32[4, 3]>
}
// CHECK-LABEL: @a_reshape_that_mixes_rows_and_channels(
// CHECK:        %sum = nn.add %mixed, %s
