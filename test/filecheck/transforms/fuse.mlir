// RUN: xdsl-opt %s --split-input-file -p nnopt-fuse | filecheck %s

func.func @chain_and_diamond(%x: !nn.tensor<f32[@n, 4]>) -> !nn.tensor<f32[@n, 4]> {
  %a = nn.exp %x : f32[@n, 4] loc("a")
  %b = nn.neg %a : f32[@n, 4] loc("b")
  %c = nn.mul %a, %b : f32[@n, 4] loc("c")
  func.return %c : !nn.tensor<f32[@n, 4]>
}
// CHECK-LABEL: @chain_and_diamond(
// CHECK-NEXT:   %0 = nn.fused : f32[@n, 4] {
// CHECK-NEXT:     %a = nn.exp %x : f32[@n, 4] loc("a")
// CHECK-NEXT:     %b = nn.neg %a : f32[@n, 4] loc("b")
// CHECK-NEXT:     %c = nn.mul %a, %b : f32[@n, 4] loc("c")
// CHECK-NEXT:     nn.yield %c
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %0 :

// -----

func.func @value_needed_outside_stays(%x: !nn.tensor<f32[4]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f32[4]>) {
  %a = nn.exp %x : f32[4]
  %b = nn.neg %a : f32[4]
  func.return %a, %b : !nn.tensor<f32[4]>, !nn.tensor<f32[4]>
}
// CHECK-LABEL: @value_needed_outside_stays(
// CHECK-NEXT:   %a = nn.exp %x : f32[4]
// CHECK-NEXT:   %b = nn.neg %a : f32[4]
// CHECK-NEXT:   func.return %a, %b :

// -----

func.func @epilogue(%x: !nn.tensor<f32[1, 2, 5]>, %w: !nn.tensor<f32[2, 2, 3]>) -> !nn.tensor<f32[1, 5, 2]> {
  %conv = nn.conv %x, %w {strides = [1], pads = [1, 1], dilations = [1]} : f32[1, 2, 5]
  %sum = nn.add %conv, %x : f32[1, 2, 5]
  %relu = nn.relu %sum : f32[1, 2, 5]
  %turned = nn.transpose %relu {order = [0, 2, 1]} : f32[1, 5, 2]
  func.return %turned : !nn.tensor<f32[1, 5, 2]>
}
// CHECK-LABEL: @epilogue(
// CHECK-NEXT:   %0 = nn.fused : f32[1, 5, 2] {
// CHECK-NEXT:     %conv = nn.conv %x, %w {strides = [1], pads = [1, 1], dilations = [1]} : f32[1, 2, 5]
// CHECK-NEXT:     %sum = nn.add %conv, %x : f32[1, 2, 5]
// CHECK-NEXT:     %relu = nn.relu %sum : f32[1, 2, 5]
// CHECK-NEXT:     %turned = nn.transpose %relu {order = [0, 2, 1]} : f32[1, 5, 2]
// CHECK-NEXT:     nn.yield %turned
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %0 :

// -----

func.func @epilogue_that_repeats_or_skips_elements_stays(%x: !nn.tensor<f32[4, 3]>, %w: !nn.tensor<f32[3, 2]>, %wide: !nn.tensor<f32[5, 4, 2]>) -> (!nn.tensor<f32[5, 4, 2]>, !nn.tensor<f32[2, 2]>) {
  %first = nn.matmul %x, %w : f32[4, 2]
  %repeated = nn.add %first, %wide : f32[5, 4, 2]
  %second = nn.matmul %x, %w : f32[4, 2]
  %skipped = nn.slice %second {starts = [0, 0], sizes = [2, 2], steps = [2, 1]} : f32[2, 2]
  func.return %repeated, %skipped : !nn.tensor<f32[5, 4, 2]>, !nn.tensor<f32[2, 2]>
}
// CHECK-LABEL: @epilogue_that_repeats_or_skips_elements_stays(
// CHECK-NEXT:   %first = nn.matmul %x, %w : f32[4, 2]
// CHECK-NEXT:   %repeated = nn.add %first, %wide : f32[5, 4, 2]
// CHECK-NEXT:   %second = nn.matmul %x, %w : f32[4, 2]
// CHECK-NEXT:   %skipped = nn.slice %second {starts = [0, 0], sizes = [2, 2], steps = [2, 1]} : f32[2, 2]
// CHECK-NEXT:   func.return %repeated, %skipped :

// -----

func.func @one_reduction_in_a_group(%x: !nn.tensor<f32[4, 4]>) -> !nn.tensor<f32[4, 4]> {
  %first = nn.matmul %x, %x : f32[4, 4]
  %second = nn.matmul %x, %x : f32[4, 4]
  %sum = nn.add %first, %second : f32[4, 4]
  func.return %sum : !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @one_reduction_in_a_group(
// CHECK-NEXT:   %first = nn.matmul %x, %x : f32[4, 4]
// CHECK-NEXT:   %0 = nn.fused : f32[4, 4] {
// CHECK-NEXT:     %second = nn.matmul %x, %x : f32[4, 4]
// CHECK-NEXT:     %sum = nn.add %first, %second : f32[4, 4]
// CHECK-NEXT:     nn.yield %sum
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %0 :

// -----

func.func @producer_of_a_reduction(%x: !nn.tensor<f32[4, 6]>) -> !nn.tensor<f32[4, 1]> {
  %square = nn.mul %x, %x : f32[4, 6]
  %sum = nn.reduce %square {kind = sum, axes = [1]} : f32[4, 1]
  func.return %sum : !nn.tensor<f32[4, 1]>
}
// CHECK-LABEL: @producer_of_a_reduction(
// CHECK-NEXT:   %0 = nn.fused : f32[4, 1] {
// CHECK-NEXT:     %square = nn.mul %x, %x : f32[4, 6]
// CHECK-NEXT:     %sum = nn.reduce %square {kind = sum, axes = [1]} : f32[4, 1]
// CHECK-NEXT:     nn.yield %sum
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %0 :

// -----

// A product reads each operand many times. That is free for a view, but not for arithmetic.
func.func @view_joins_a_product_and_arithmetic_does_not(%x: !nn.tensor<f32[4, 3]>, %w: !nn.tensor<f32[5, 3]>) -> !nn.tensor<f32[4, 5]> {
  %power = nn.exp %x : f32[4, 3]
  %turned = nn.transpose %w {order = [1, 0]} : f32[3, 5]
  %product = nn.matmul %power, %turned : f32[4, 5]
  func.return %product : !nn.tensor<f32[4, 5]>
}
// CHECK-LABEL: @view_joins_a_product_and_arithmetic_does_not(
// CHECK-NEXT:   %power = nn.exp %x : f32[4, 3]
// CHECK-NEXT:   %0 = nn.fused : f32[4, 5] {
// CHECK-NEXT:     %turned = nn.transpose %w {order = [1, 0]} : f32[3, 5]
// CHECK-NEXT:     %product = nn.matmul %power, %turned : f32[4, 5]
// CHECK-NEXT:     nn.yield %product
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %0 :

// -----

func.func @broadcast_arithmetic_stays(%x: !nn.tensor<f32[4, 3]>, %row: !nn.tensor<f32[3]>) -> !nn.tensor<f32[4, 3]> {
  %power = nn.exp %row : f32[3]
  %sum = nn.add %x, %power : f32[4, 3]
  func.return %sum : !nn.tensor<f32[4, 3]>
}
// CHECK-LABEL: @broadcast_arithmetic_stays(
// CHECK-NEXT:   %power = nn.exp %row : f32[3]
// CHECK-NEXT:   %sum = nn.add %x, %power : f32[4, 3]
// CHECK-NEXT:   func.return %sum :

// -----

func.func @reshape_joins_where_steps_are_even(%x: !nn.tensor<f32[2, 6]>, %y: !nn.tensor<f32[4, 3]>) -> (!nn.tensor<f32[3, 4]>, !nn.tensor<f32[12]>) {
  %even = nn.reshape %x {shape = [3, 4]} : f32[3, 4]
  %a = nn.neg %even : f32[3, 4]
  %turned = nn.transpose %y {order = [1, 0]} : f32[3, 4]
  %uneven = nn.reshape %turned {shape = [12]} : f32[12]
  %b = nn.neg %uneven : f32[12]
  func.return %a, %b : !nn.tensor<f32[3, 4]>, !nn.tensor<f32[12]>
}
// CHECK-LABEL: @reshape_joins_where_steps_are_even(
// CHECK-NEXT:   %0 = nn.fused : f32[3, 4] {
// CHECK-NEXT:     %even = nn.reshape %x {shape = [3, 4]} : f32[3, 4]
// CHECK-NEXT:     %a = nn.neg %even : f32[3, 4]
// CHECK-NEXT:     nn.yield %a
// CHECK-NEXT:   }
// CHECK-NEXT:   %turned = nn.transpose %y {order = [1, 0]} : f32[3, 4]
// CHECK-NEXT:   %1 = nn.fused : f32[12] {
// CHECK-NEXT:     %uneven = nn.reshape %turned {shape = [12]} : f32[12]
// CHECK-NEXT:     %b = nn.neg %uneven : f32[12]
// CHECK-NEXT:     nn.yield %b
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %0, %1 :

// -----

func.func @reshape_does_not_end_a_group(%x: !nn.tensor<f32[2, 6]>) -> !nn.tensor<f32[12]> {
  %power = nn.exp %x : f32[2, 6]
  %flat = nn.reshape %power {shape = [12]} : f32[12]
  func.return %flat : !nn.tensor<f32[12]>
}
// CHECK-LABEL: @reshape_does_not_end_a_group(
// CHECK-NEXT:   %power = nn.exp %x : f32[2, 6]
// CHECK-NEXT:   %flat = nn.reshape %power {shape = [12]} : f32[12]
// CHECK-NEXT:   func.return %flat :

// -----

// The fill stands for an element of the result of exp, so it must not go through exp.
func.func @padded_and_gathered_values_stay(%x: !nn.tensor<f32[4]>, %positions: !nn.tensor<i32[2]>) -> (!nn.tensor<f32[6]>, !nn.tensor<f32[2]>) {
  %first = nn.exp %x : f32[4]
  %padded = nn.pad %first {pads = [1, 1]} : f32[6]
  %second = nn.exp %x : f32[4]
  %negated = nn.neg %positions : i32[2]
  %picked = nn.gather %second, %negated {axis = 0} : f32[2]
  func.return %padded, %picked : !nn.tensor<f32[6]>, !nn.tensor<f32[2]>
}
// CHECK-LABEL: @padded_and_gathered_values_stay(
// CHECK-NEXT:   %first = nn.exp %x : f32[4]
// CHECK-NEXT:   %padded = nn.pad %first {pads = [1, 1]} : f32[6]
// CHECK-NEXT:   %second = nn.exp %x : f32[4]
// CHECK-NEXT:   %0 = nn.fused : f32[2] {
// CHECK-NEXT:     %negated = nn.neg %positions : i32[2]
// CHECK-NEXT:     %picked = nn.gather %second, %negated {axis = 0} : f32[2]
// CHECK-NEXT:     nn.yield %picked
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %padded, %0 :

// -----

func.func @concat_takes_producers_but_no_epilogue(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[8]> {
  %power = nn.exp %x : f32[4]
  %joined = nn.concat %power, %x {axis = 0} : f32[8]
  %negated = nn.neg %joined : f32[8]
  func.return %negated : !nn.tensor<f32[8]>
}
// CHECK-LABEL: @concat_takes_producers_but_no_epilogue(
// CHECK-NEXT:   %0 = nn.fused : f32[8] {
// CHECK-NEXT:     %power = nn.exp %x : f32[4]
// CHECK-NEXT:     %joined = nn.concat %power, %x {axis = 0} : f32[8]
// CHECK-NEXT:     nn.yield %joined
// CHECK-NEXT:   }
// CHECK-NEXT:   %negated = nn.neg %0 : f32[8]
// CHECK-NEXT:   func.return %negated :

// -----

func.func @transpose_read_by_many_rows_is_stored(%few: !nn.tensor<f32[100, 64]>, %many: !nn.tensor<f32[300, 64]>, %k: !nn.tensor<f32[500, 64]>) -> (!nn.tensor<f32[100, 500]>, !nn.tensor<f32[300, 500]>) {
  %fused = nn.transpose %k {order = [1, 0]} : f32[64, 500]
  %short = nn.matmul %few, %fused : f32[100, 500]
  %stored = nn.transpose %k {order = [1, 0]} : f32[64, 500]
  %long = nn.matmul %many, %stored : f32[300, 500]
  func.return %short, %long : !nn.tensor<f32[100, 500]>, !nn.tensor<f32[300, 500]>
}
// CHECK-LABEL: @transpose_read_by_many_rows_is_stored(
// CHECK-NEXT:   nn.fused : f32[100, 500] {
// CHECK:          nn.yield %short
// CHECK-NEXT:   }
// CHECK-NEXT:   %stored = nn.transpose %k
// CHECK-NEXT:   %long = nn.matmul %many, %stored

// -----

func.func @large_transposes_stay_out_of_rows_and_transforms(%x: !nn.tensor<f32[200, 300]>, %small: !nn.tensor<f32[20, 30]>, %tiles: !nn.tensor<f32[1, 2, 4, 8]>) -> (!nn.tensor<f32[300, 200]>, !nn.tensor<f32[30, 20]>, !nn.tensor<f32[1, 8, 4]>) {
  %turned = nn.transpose %x {order = [1, 0]} : f32[300, 200]
  %y = nn.layer_norm %turned {epsilon = 1.0e-05} : f32[300, 200]
  %gathered = nn.transpose %small {order = [1, 0]} : f32[30, 20]
  %z = nn.layer_norm %gathered {epsilon = 1.0e-05} : f32[30, 20]
  %image = nn.winograd_output %tiles {sizes = [4], tile = 2} : f32[1, 4, 8]
  %planes = nn.transpose %image {order = [0, 2, 1]} : f32[1, 8, 4]
  func.return %y, %z, %planes : !nn.tensor<f32[300, 200]>, !nn.tensor<f32[30, 20]>, !nn.tensor<f32[1, 8, 4]>
}
// CHECK-LABEL: @large_transposes_stay_out_of_rows_and_transforms(
// CHECK-NEXT:   %turned = nn.transpose %x
// CHECK-NEXT:   %y = nn.layer_norm %turned
// CHECK-NEXT:   nn.fused : f32[30, 20] {
// CHECK:          nn.yield %z
// CHECK-NEXT:   }
// CHECK-NEXT:   %image = nn.winograd_output
// CHECK-NEXT:   %planes = nn.transpose %image
