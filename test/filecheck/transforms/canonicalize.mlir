// RUN: xdsl-opt %s --split-input-file -p nnopt-canonicalize | filecheck %s

func.func @identities(%x: !nn.tensor<f32[@n, 3]>) -> !nn.tensor<f32[@n, 3]> {
  %a = nn.reshape %x {shape = [@n, 3]} : f32[@n, 3]
  %b = nn.broadcast %a {shape = [@n, 3]} : f32[@n, 3]
  %c = nn.cast %b {to = f32} : f32[@n, 3]
  %d = nn.concat %c {axis = 0} : f32[@n, 3]
  %e = nn.slice %d {starts = [0, 0], sizes = [@n, 3], steps = [1, 1]} : f32[@n, 3]
  %f = nn.pad %e {pads = [0, 0, 0, 0]} : f32[@n, 3]
  func.return %f : !nn.tensor<f32[@n, 3]>
}
// CHECK-LABEL: @identities(
// CHECK-NEXT:   func.return %x :

// -----

func.func @reversal_and_shift_keep_the_type_but_stay(%x: !nn.tensor<f32[3]>) -> (!nn.tensor<f32[3]>, !nn.tensor<f32[3]>) {
  %reversed = nn.slice %x {starts = [2], sizes = [3], steps = [-1]} : f32[3]
  %shifted = nn.pad %x {pads = [1, -1]} : f32[3]
  func.return %reversed, %shifted : !nn.tensor<f32[3]>, !nn.tensor<f32[3]>
}
// CHECK-LABEL: @reversal_and_shift_keep_the_type_but_stay(
// CHECK-NEXT:   %reversed = nn.slice %x {starts = [2], sizes = [3], steps = [-1]} : f32[3]
// CHECK-NEXT:   %shifted = nn.pad %x {pads = [1, -1]} : f32[3]
// CHECK-NEXT:   func.return %reversed, %shifted :

// -----

func.func @chains_of_views(%x: !nn.tensor<f32[2, 3, 4]>) -> (!nn.tensor<f32[24]>, !nn.tensor<f32[3, 4, 2]>, !nn.tensor<f32[2, 3, 4]>) {
  %a = nn.reshape %x {shape = [6, 4]} : f32[6, 4] loc("a")
  %b = nn.reshape %a {shape = [24]} : f32[24] loc("b")
  %c = nn.transpose %x {order = [1, 0, 2]} : f32[3, 2, 4] loc("c")
  %d = nn.transpose %c {order = [0, 2, 1]} : f32[3, 4, 2] loc("d")
  %e = nn.transpose %d {order = [2, 0, 1]} : f32[2, 3, 4] loc("e")
  func.return %b, %d, %e : !nn.tensor<f32[24]>, !nn.tensor<f32[3, 4, 2]>, !nn.tensor<f32[2, 3, 4]>
}
// CHECK-LABEL: @chains_of_views(
// CHECK-NEXT:   %b = nn.reshape %x {shape = [24]} : f32[24] loc(fused["a", "b"])
// CHECK-NEXT:   %d = nn.transpose %x {order = [1, 2, 0]} : f32[3, 4, 2] loc(fused["c", "d"])
// CHECK-NEXT:   func.return %b, %d, %x :

// -----

func.func @alternating_views_stay(%x: !nn.tensor<f32[2, 3, 4]>) -> !nn.tensor<f32[3, 2, 4]> {
  %a = nn.reshape %x {shape = [6, 4]} : f32[6, 4]
  %b = nn.transpose %a {order = [1, 0]} : f32[4, 6]
  %c = nn.reshape %b {shape = [2, 3, 4]} : f32[2, 3, 4]
  %d = nn.transpose %c {order = [1, 0, 2]} : f32[3, 2, 4]
  func.return %d : !nn.tensor<f32[3, 2, 4]>
}
// CHECK-LABEL: @alternating_views_stay(
// CHECK-NEXT:   %a = nn.reshape %x {shape = [6, 4]} : f32[6, 4]
// CHECK-NEXT:   %b = nn.transpose %a {order = [1, 0]} : f32[4, 6]
// CHECK-NEXT:   %c = nn.reshape %b {shape = [2, 3, 4]} : f32[2, 3, 4]
// CHECK-NEXT:   %d = nn.transpose %c {order = [1, 0, 2]} : f32[3, 2, 4]
// CHECK-NEXT:   func.return %d :

// -----

func.func @transpose_is_a_reshape_if_only_unit_axes_move(%x: !nn.tensor<f32[2, 1, 3]>) -> (!nn.tensor<f32[1, 2, 3]>, !nn.tensor<f32[3, 1, 2]>) {
  %in_order = nn.transpose %x {order = [1, 0, 2]} : f32[1, 2, 3]
  %out_of_order = nn.transpose %x {order = [2, 1, 0]} : f32[3, 1, 2]
  func.return %in_order, %out_of_order : !nn.tensor<f32[1, 2, 3]>, !nn.tensor<f32[3, 1, 2]>
}
// CHECK-LABEL: @transpose_is_a_reshape_if_only_unit_axes_move(
// CHECK-NEXT:   %in_order = nn.reshape %x {shape = [1, 2, 3]} : f32[1, 2, 3]
// CHECK-NEXT:   %out_of_order = nn.transpose %x {order = [2, 1, 0]} : f32[3, 1, 2]
// CHECK-NEXT:   func.return %in_order, %out_of_order :

// -----

func.func @neutral_operands(%x: !nn.tensor<f32[2]>, %i: !nn.tensor<i32[2]>) -> (!nn.tensor<f32[2]>, !nn.tensor<i32[2]>) {
  %one = nn.constant [1.0, 1.0] : f32[2]
  %zero = nn.constant [0.0] : f32[]
  %none = nn.constant [0] : i32[]
  %a = nn.mul %one, %x : f32[2]
  %b = nn.div %a, %one : f32[2]
  %c = nn.sub %b, %zero : f32[2]
  %j = nn.add %none, %i : i32[2]
  func.return %c, %j : !nn.tensor<f32[2]>, !nn.tensor<i32[2]>
}
// CHECK-LABEL: @neutral_operands(
// CHECK-NEXT:   func.return %x, %i :

// -----

// These would change the sign of a zero, lose a NaN or lose a broadcast.
func.func @nearly_neutral_operands_stay(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2, 2]> {
  %zero = nn.constant [0.0] : f32[]
  %negative_zero = nn.constant [-0.0] : f32[]
  %ones = nn.constant [1.0, 1.0] : f32[2, 1]
  %a = nn.add %x, %zero : f32[2]
  %b = nn.sub %a, %negative_zero : f32[2]
  %c = nn.sub %zero, %b : f32[2]
  %d = nn.mul %c, %zero : f32[2]
  %e = nn.sub %d, %d : f32[2]
  %f = nn.mul %e, %ones : f32[2, 2]
  func.return %f : !nn.tensor<f32[2, 2]>
}
// CHECK-LABEL: @nearly_neutral_operands_stay(
// CHECK-NEXT:   %zero = nn.constant [0.0] : f32[]
// CHECK-NEXT:   %negative_zero = nn.constant [-0.0] : f32[]
// CHECK-NEXT:   %ones = nn.constant [1.0, 1.0] : f32[2, 1]
// CHECK-NEXT:   %a = nn.add %x, %zero : f32[2]
// CHECK-NEXT:   %b = nn.sub %a, %negative_zero : f32[2]
// CHECK-NEXT:   %c = nn.sub %zero, %b : f32[2]
// CHECK-NEXT:   %d = nn.mul %c, %zero : f32[2]
// CHECK-NEXT:   %e = nn.sub %d, %d : f32[2]
// CHECK-NEXT:   %f = nn.mul %e, %ones : f32[2, 2]
// CHECK-NEXT:   func.return %f :

// -----

func.func @small_powers(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2]> {
  %one = nn.constant [1.0] : f32[]
  %two = nn.constant [2.0] : f32[]
  %three = nn.constant [3.0] : f32[]
  %a = nn.pow %x, %one : f32[2]
  %b = nn.pow %a, %two : f32[2] loc("square")
  %c = nn.pow %b, %three : f32[2] loc("cube")
  func.return %c : !nn.tensor<f32[2]>
}
// CHECK-LABEL: @small_powers(
// CHECK-NEXT:   %b = nn.mul %x, %x : f32[2] loc("square")
// CHECK-NEXT:   %0 = nn.mul %b, %b : f32[2] loc("cube")
// CHECK-NEXT:   %c = nn.mul %0, %b : f32[2] loc("cube")
// CHECK-NEXT:   func.return %c :

// -----

func.func @inverse_root(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2]> {
  %exponent = nn.constant [-0.5] : f32[]
  %y = nn.pow %x, %exponent : f32[2]
  func.return %y : !nn.tensor<f32[2]>
}
// CHECK-LABEL: @inverse_root(
// CHECK-NOT:    nn.pow
// CHECK:        nn.sqrt
// CHECK:        %y = nn.div

// -----

func.func @other_powers_stay(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2]> {
  %fraction = nn.constant [2.5] : f32[]
  %mixed = nn.constant [2.0, 3.0] : f32[2]
  %a = nn.pow %x, %fraction : f32[2]
  %b = nn.pow %a, %mixed : f32[2]
  func.return %b : !nn.tensor<f32[2]>
}
// CHECK-LABEL: @other_powers_stay(
// CHECK-NEXT:   %fraction = nn.constant [2.5] : f32[]
// CHECK-NEXT:   %mixed = nn.constant [2.0, 3.0] : f32[2]
// CHECK-NEXT:   %a = nn.pow %x, %fraction : f32[2]
// CHECK-NEXT:   %b = nn.pow %a, %mixed : f32[2]
// CHECK-NEXT:   func.return %b :

// -----

func.func @zero_padding_joins_the_conv(%x: !nn.tensor<f32[1, 2, 5]>, %w: !nn.tensor<f32[3, 2, 3]>) -> !nn.tensor<f32[1, 3, 8]> {
  %padded = nn.pad %x {pads = [0, 0, 1, 0, 0, 2]} : f32[1, 2, 8] loc("pad")
  %conv = nn.conv %padded, %w {strides = [1], pads = [1, 1], dilations = [1]} : f32[1, 3, 8] loc("conv")
  func.return %conv : !nn.tensor<f32[1, 3, 8]>
}
// CHECK-LABEL: @zero_padding_joins_the_conv(
// CHECK-NEXT:   %conv = nn.conv %x, %w {strides = [1], pads = [2, 3], dilations = [1]} : f32[1, 3, 8] loc(fused["pad", "conv"])
// CHECK-NEXT:   func.return %conv :

// -----

func.func @other_padding_stays(%x: !nn.tensor<f32[1, 2, 5]>, %w: !nn.tensor<f32[3, 2, 3]>) -> (!nn.tensor<f32[1, 3, 5]>, !nn.tensor<f32[2, 3, 3]>, !nn.tensor<f32[1, 3, 4]>) {
  %ones = nn.pad %x {pads = [0, 0, 1, 0, 0, 1], fill = 1.0} : f32[1, 2, 7]
  %a = nn.conv %ones, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 3, 5]
  %batch = nn.pad %x {pads = [1, 0, 0, 0, 0, 0]} : f32[2, 2, 5]
  %b = nn.conv %batch, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[2, 3, 3]
  %cropped = nn.pad %x {pads = [0, 0, -1, 0, 0, 0]} : f32[1, 2, 4]
  %c = nn.conv %cropped, %w {strides = [1], pads = [1, 1], dilations = [1]} : f32[1, 3, 4]
  func.return %a, %b, %c : !nn.tensor<f32[1, 3, 5]>, !nn.tensor<f32[2, 3, 3]>, !nn.tensor<f32[1, 3, 4]>
}
// CHECK-LABEL: @other_padding_stays(
// CHECK-NEXT:   %ones = nn.pad %x {pads = [0, 0, 1, 0, 0, 1], fill = 1.0} : f32[1, 2, 7]
// CHECK-NEXT:   %a = nn.conv %ones, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 3, 5]
// CHECK-NEXT:   %batch = nn.pad %x {pads = [1, 0, 0, 0, 0, 0]} : f32[2, 2, 5]
// CHECK-NEXT:   %b = nn.conv %batch, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[2, 3, 3]
// CHECK-NEXT:   %cropped = nn.pad %x {pads = [0, 0, -1, 0, 0, 0]} : f32[1, 2, 4]
// CHECK-NEXT:   %c = nn.conv %cropped, %w {strides = [1], pads = [1, 1], dilations = [1]} : f32[1, 3, 4]
// CHECK-NEXT:   func.return %a, %b, %c :

// -----

func.func @equal_ops_are_shared(%x: !nn.tensor<f32[2, 2]>) -> (!nn.tensor<f32[2, 2]>, !nn.tensor<f32[2, 2]>, !nn.tensor<f32[2, 2]>) {
  %a = nn.softmax %x {axis = 0} : f32[2, 2] loc("a")
  %b = nn.softmax %x {axis = 0} : f32[2, 2] loc("b")
  %other_axis = nn.softmax %x {axis = 1} : f32[2, 2] loc("c")
  func.return %a, %b, %other_axis : !nn.tensor<f32[2, 2]>, !nn.tensor<f32[2, 2]>, !nn.tensor<f32[2, 2]>
}
// CHECK-LABEL: @equal_ops_are_shared(
// CHECK-NEXT:   %a = nn.softmax %x {axis = 0} : f32[2, 2] loc(fused["a", "b"])
// CHECK-NEXT:   %other_axis = nn.softmax %x {axis = 1} : f32[2, 2] loc("c")
// CHECK-NEXT:   func.return %a, %a, %other_axis :

// -----

func.func @run_time_statistics_become_reductions(%x: !nn.tensor<f32[2, 5, 3]>, %v: !nn.tensor<f32[3]>) -> !nn.tensor<f32[2, 5, 3]> {
  %norm = nn.batch_norm %x, %v, %v {axis = 2, epsilon = 0.5} : f32[2, 5, 3]
  func.return %norm : !nn.tensor<f32[2, 5, 3]>
}
// CHECK-LABEL: @run_time_statistics_become_reductions(
// CHECK:        {kind = mean, axes = [1]} : f64[2, 1, 3]
// CHECK-NEXT:   {kind = mean, axes = [0]} : f64[1, 1, 3]
// CHECK:        {kind = mean, axes = [1]} : f64[2, 1, 3]
// CHECK-NEXT:   {kind = mean, axes = [0]} : f64[1, 1, 3]
// CHECK-NOT:    nn.batch_norm
// CHECK:        func.return

// -----

func.func @given_statistics_are_used(%x: !nn.tensor<f32[2, 3]>, %v: !nn.tensor<f32[3]>) -> !nn.tensor<f32[2, 3]> {
  %norm = nn.batch_norm %x, %v, %v, %v, %v {axis = 1, epsilon = 0.5} : f32[2, 3]
  func.return %norm : !nn.tensor<f32[2, 3]>
}
// CHECK-LABEL: @given_statistics_are_used(
// CHECK-NEXT:   %norm = nn.batch_norm %x, %v, %v, %v, %v {
// CHECK-NEXT:   func.return %norm :

// -----

func.func @zeros_before_a_max_pool(%x: !nn.tensor<f32[1, 2, 5]>) -> (!nn.tensor<f32[1, 2, 6]>, !nn.tensor<f32[1, 2, 6]>) {
  %relu = nn.relu %x : f32[1, 2, 5]
  %a = nn.pad %relu {pads = [0, 0, 1, 0, 0, 1]} : f32[1, 2, 7]
  %merged = nn.max_pool %a {window = [2], strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 6]
  %b = nn.pad %x {pads = [0, 0, 1, 0, 0, 1]} : f32[1, 2, 7]
  %kept = nn.max_pool %b {window = [2], strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 6]
  func.return %merged, %kept : !nn.tensor<f32[1, 2, 6]>, !nn.tensor<f32[1, 2, 6]>
}
// CHECK-LABEL: @zeros_before_a_max_pool(
// CHECK:        %merged = nn.max_pool %relu {window = [2], strides = [1], pads = [1, 1],
// CHECK-NEXT:   %b = nn.pad %x
// CHECK-NEXT:   %kept = nn.max_pool %b

// -----

func.func @flattened_products(%x: !nn.tensor<f32[2, 3, 5]>, %w: !nn.tensor<f32[5, 4]>) -> (!nn.tensor<f32[2, 3, 4]>, !nn.tensor<f32[6, 2, 2]>) {
  %rows = nn.reshape %x {shape = [6, 5]} : f32[6, 5]
  %a = nn.matmul %rows, %w : f32[6, 4]
  %restored = nn.reshape %a {shape = [2, 3, 4]} : f32[2, 3, 4]
  %b = nn.matmul %rows, %w : f32[6, 4]
  %split = nn.reshape %b {shape = [6, 2, 2]} : f32[6, 2, 2]
  func.return %restored, %split : !nn.tensor<f32[2, 3, 4]>, !nn.tensor<f32[6, 2, 2]>
}
// CHECK-LABEL: @flattened_products(
// CHECK:        %restored = nn.matmul %x, %w : f32[2, 3, 4]
// CHECK-NEXT:   %b = nn.matmul %rows, %w : f32[6, 4]
