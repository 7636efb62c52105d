// RUN: xdsl-opt %s --split-input-file -p nnopt-recognize | filecheck %s

func.func @layer_norm(%x: !nn.tensor<f32[4, 4]>) -> !nn.tensor<f32[4, 4]> {
  %epsilon = nn.constant [0.25] : f32[]
  %mean = nn.reduce %x {kind = mean, axes = [1]} : f32[4, 1] loc("mean")
  %d = nn.sub %x, %mean : f32[4, 4]
  %square = nn.mul %d, %d : f32[4, 4]
  %variance = nn.reduce %square {kind = mean, axes = [1]} : f32[4, 1]
  %shifted = nn.add %variance, %epsilon : f32[4, 1]
  %root = nn.sqrt %shifted : f32[4, 1]
  %y = nn.div %d, %root : f32[4, 4] loc("div")
  func.return %y : !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @layer_norm(
// CHECK-NEXT:   %y = nn.layer_norm %x {epsilon = 0.25} : f32[4, 4] loc(fused["mean", "div"])
// CHECK-NEXT:   func.return %y :

// -----

func.func @layer_norm_over_two_axes_by_reciprocal(%x: !nn.tensor<f32[4, 4]>) -> !nn.tensor<f32[4, 4]> {
  %epsilon = nn.constant [0.25] : f32[]
  %mean = nn.reduce %x {kind = mean, axes = [0, 1]} : f32[1, 1] loc("mean")
  %d = nn.sub %x, %mean : f32[4, 4]
  %square = nn.mul %d, %d : f32[4, 4]
  %variance = nn.reduce %square {kind = mean, axes = [0, 1]} : f32[1, 1]
  %shifted = nn.add %variance, %epsilon : f32[1, 1]
  %root = nn.sqrt %shifted : f32[1, 1]
  %one = nn.constant [1.0] : f32[]
  %inverse = nn.div %one, %root : f32[1, 1]
  %y = nn.mul %inverse, %d : f32[4, 4]
  func.return %y : !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @layer_norm_over_two_axes_by_reciprocal(
// CHECK-NEXT:   %0 = nn.reshape %x {shape = [16]} : f32[16] loc("mean")
// CHECK-NEXT:   %1 = nn.layer_norm %0 {epsilon = 0.25} : f32[16] loc("mean")
// CHECK-NEXT:   %y = nn.reshape %1 {shape = [4, 4]} : f32[4, 4] loc("mean")
// CHECK-NEXT:   func.return %y :

// -----

func.func @norm_over_a_leading_axis_stays(%x: !nn.tensor<f32[4, 4]>) -> !nn.tensor<f32[4, 4]> {
  %epsilon = nn.constant [0.25] : f32[]
  %mean = nn.reduce %x {kind = mean, axes = [0]} : f32[1, 4] loc("mean")
  %d = nn.sub %x, %mean : f32[4, 4]
  %square = nn.mul %d, %d : f32[4, 4]
  %variance = nn.reduce %square {kind = mean, axes = [0]} : f32[1, 4]
  %shifted = nn.add %variance, %epsilon : f32[1, 4]
  %root = nn.sqrt %shifted : f32[1, 4]
  %y = nn.div %d, %root : f32[4, 4] loc("div")
  func.return %y : !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @norm_over_a_leading_axis_stays(
// CHECK-NEXT:   %epsilon = nn.constant [0.25] : f32[]
// CHECK-NEXT:   %mean = nn.reduce %x {kind = mean, axes = [0]} : f32[1, 4] loc("mean")
// CHECK-NEXT:   %d = nn.sub %x, %mean : f32[4, 4]
// CHECK-NEXT:   %square = nn.mul %d, %d : f32[4, 4]
// CHECK-NEXT:   %variance = nn.reduce %square {kind = mean, axes = [0]} : f32[1, 4]
// CHECK-NEXT:   %shifted = nn.add %variance, %epsilon : f32[1, 4]
// CHECK-NEXT:   %root = nn.sqrt %shifted : f32[1, 4]
// CHECK-NEXT:   %y = nn.div %d, %root : f32[4, 4] loc("div")
// CHECK-NEXT:   func.return %y :

// -----

func.func @variance_over_another_axis_stays(%x: !nn.tensor<f32[4, 4]>) -> !nn.tensor<f32[4, 4]> {
  %epsilon = nn.constant [0.25] : f32[]
  %mean = nn.reduce %x {kind = mean, axes = [1]} : f32[4, 1] loc("mean")
  %d = nn.sub %x, %mean : f32[4, 4]
  %square = nn.mul %d, %d : f32[4, 4]
  %variance = nn.reduce %square {kind = mean, axes = [0]} : f32[1, 4]
  %shifted = nn.add %variance, %epsilon : f32[1, 4]
  %root = nn.sqrt %shifted : f32[1, 4]
  %y = nn.div %d, %root : f32[4, 4] loc("div")
  func.return %y : !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @variance_over_another_axis_stays(
// CHECK-NEXT:   %epsilon = nn.constant [0.25] : f32[]
// CHECK-NEXT:   %mean = nn.reduce %x {kind = mean, axes = [1]} : f32[4, 1] loc("mean")
// CHECK-NEXT:   %d = nn.sub %x, %mean : f32[4, 4]
// CHECK-NEXT:   %square = nn.mul %d, %d : f32[4, 4]
// CHECK-NEXT:   %variance = nn.reduce %square {kind = mean, axes = [0]} : f32[1, 4]
// CHECK-NEXT:   %shifted = nn.add %variance, %epsilon : f32[1, 4]
// CHECK-NEXT:   %root = nn.sqrt %shifted : f32[1, 4]
// CHECK-NEXT:   %y = nn.div %d, %root : f32[4, 4] loc("div")
// CHECK-NEXT:   func.return %y :

// -----

func.func @mean_of_another_product_stays(%x: !nn.tensor<f32[4, 4]>) -> !nn.tensor<f32[4, 4]> {
  %epsilon = nn.constant [0.25] : f32[]
  %mean = nn.reduce %x {kind = mean, axes = [1]} : f32[4, 1] loc("mean")
  %d = nn.sub %x, %mean : f32[4, 4]
  %square = nn.mul %d, %x : f32[4, 4]
  %variance = nn.reduce %square {kind = mean, axes = [1]} : f32[4, 1]
  %shifted = nn.add %variance, %epsilon : f32[4, 1]
  %root = nn.sqrt %shifted : f32[4, 1]
  %y = nn.div %d, %root : f32[4, 4] loc("div")
  func.return %y : !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @mean_of_another_product_stays(
// CHECK-NEXT:   %epsilon = nn.constant [0.25] : f32[]
// CHECK-NEXT:   %mean = nn.reduce %x {kind = mean, axes = [1]} : f32[4, 1] loc("mean")
// CHECK-NEXT:   %d = nn.sub %x, %mean : f32[4, 4]
// CHECK-NEXT:   %square = nn.mul %d, %x : f32[4, 4]
// CHECK-NEXT:   %variance = nn.reduce %square {kind = mean, axes = [1]} : f32[4, 1]
// CHECK-NEXT:   %shifted = nn.add %variance, %epsilon : f32[4, 1]
// CHECK-NEXT:   %root = nn.sqrt %shifted : f32[4, 1]
// CHECK-NEXT:   %y = nn.div %d, %root : f32[4, 4] loc("div")
// CHECK-NEXT:   func.return %y :

// -----

func.func @gelu(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %root_two = nn.constant [1.4142135] : f32[]
  %one = nn.constant [1.0] : f32[]
  %half = nn.constant [0.5] : f32[]
  %scaled = nn.div %x, %root_two : f32[4]
  %curve = nn.erf %scaled : f32[4] loc("erf")
  %gate = nn.add %curve, %one : f32[4]
  %gated = nn.mul %x, %gate : f32[4]
  %y = nn.mul %gated, %half : f32[4] loc("halve")
  func.return %y : !nn.tensor<f32[4]>
}
// CHECK-LABEL: @gelu(
// CHECK-NEXT:   %y = nn.gelu %x : f32[4] loc(fused["erf", "halve"])
// CHECK-NEXT:   func.return %y :

// -----

func.func @another_scale_stays(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %root_two = nn.constant [1.414] : f32[]
  %one = nn.constant [1.0] : f32[]
  %half = nn.constant [0.5] : f32[]
  %scaled = nn.div %x, %root_two : f32[4]
  %curve = nn.erf %scaled : f32[4] loc("erf")
  %gate = nn.add %curve, %one : f32[4]
  %gated = nn.mul %x, %gate : f32[4]
  %y = nn.mul %gated, %half : f32[4] loc("halve")
  func.return %y : !nn.tensor<f32[4]>
}
// CHECK-LABEL: @another_scale_stays(
// CHECK-NEXT:   %root_two = nn.constant [1.414] : f32[]
// CHECK-NEXT:   %one = nn.constant [1.0] : f32[]
// CHECK-NEXT:   %half = nn.constant [0.5] : f32[]
// CHECK-NEXT:   %scaled = nn.div %x, %root_two : f32[4]
// CHECK-NEXT:   %curve = nn.erf %scaled : f32[4] loc("erf")
// CHECK-NEXT:   %gate = nn.add %curve, %one : f32[4]
// CHECK-NEXT:   %gated = nn.mul %x, %gate : f32[4]
// CHECK-NEXT:   %y = nn.mul %gated, %half : f32[4] loc("halve")
// CHECK-NEXT:   func.return %y :

// -----

func.func @gate_on_another_value_stays(%x: !nn.tensor<f32[4]>, %z: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %root_two = nn.constant [1.4142135] : f32[]
  %one = nn.constant [1.0] : f32[]
  %half = nn.constant [0.5] : f32[]
  %scaled = nn.div %z, %root_two : f32[4]
  %curve = nn.erf %scaled : f32[4] loc("erf")
  %gate = nn.add %curve, %one : f32[4]
  %gated = nn.mul %x, %gate : f32[4]
  %y = nn.mul %gated, %half : f32[4] loc("halve")
  func.return %y : !nn.tensor<f32[4]>
}
// CHECK-LABEL: @gate_on_another_value_stays(
// CHECK-NEXT:   %root_two = nn.constant [1.4142135] : f32[]
// CHECK-NEXT:   %one = nn.constant [1.0] : f32[]
// CHECK-NEXT:   %half = nn.constant [0.5] : f32[]
// CHECK-NEXT:   %scaled = nn.div %z, %root_two : f32[4]
// CHECK-NEXT:   %curve = nn.erf %scaled : f32[4] loc("erf")
// CHECK-NEXT:   %gate = nn.add %curve, %one : f32[4]
// CHECK-NEXT:   %gated = nn.mul %x, %gate : f32[4]
// CHECK-NEXT:   %y = nn.mul %gated, %half : f32[4] loc("halve")
// CHECK-NEXT:   func.return %y :

// -----

func.func @gelu_by_tanh(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %three = nn.constant [3.0] : f32[]
  %weight = nn.constant [0.044715] : f32[]
  %slope = nn.constant [0.7978846] : f32[]
  %one = nn.constant [1.0] : f32[]
  %half = nn.constant [0.5] : f32[]
  %cube = nn.pow %x, %three : f32[4]
  %term = nn.mul %weight, %cube : f32[4]
  %cubic = nn.add %x, %term : f32[4]
  %scaled = nn.mul %cubic, %slope : f32[4]
  %curve = nn.tanh %scaled : f32[4]
  %gate = nn.add %one, %curve : f32[4]
  %halved = nn.mul %half, %x : f32[4]
  %y = nn.mul %halved, %gate : f32[4]
  func.return %y : !nn.tensor<f32[4]>
}
// CHECK-LABEL: @gelu_by_tanh(
// CHECK-NEXT:   %y = nn.gelu %x {approximate = true} : f32[4]
// CHECK-NEXT:   func.return %y :

// -----

func.func @another_cubic_stays(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %three = nn.constant [3.0] : f32[]
  %weight = nn.constant [0.045] : f32[]
  %slope = nn.constant [0.7978846] : f32[]
  %one = nn.constant [1.0] : f32[]
  %half = nn.constant [0.5] : f32[]
  %cube = nn.pow %x, %three : f32[4]
  %term = nn.mul %weight, %cube : f32[4]
  %cubic = nn.add %x, %term : f32[4]
  %scaled = nn.mul %cubic, %slope : f32[4]
  %curve = nn.tanh %scaled : f32[4]
  %gate = nn.add %one, %curve : f32[4]
  %halved = nn.mul %half, %x : f32[4]
  %y = nn.mul %halved, %gate : f32[4]
  func.return %y : !nn.tensor<f32[4]>
}
// CHECK-LABEL: @another_cubic_stays(
// CHECK-NEXT:   %three = nn.constant [3.0] : f32[]
// CHECK-NEXT:   %weight = nn.constant [0.045] : f32[]
// CHECK-NEXT:   %slope = nn.constant [0.7978846] : f32[]
// CHECK-NEXT:   %one = nn.constant [1.0] : f32[]
// CHECK-NEXT:   %half = nn.constant [0.5] : f32[]
// CHECK-NEXT:   %cube = nn.pow %x, %three : f32[4]
// CHECK-NEXT:   %term = nn.mul %weight, %cube : f32[4]
// CHECK-NEXT:   %cubic = nn.add %x, %term : f32[4]
// CHECK-NEXT:   %scaled = nn.mul %cubic, %slope : f32[4]
// CHECK-NEXT:   %curve = nn.tanh %scaled : f32[4]
// CHECK-NEXT:   %gate = nn.add %one, %curve : f32[4]
// CHECK-NEXT:   %halved = nn.mul %half, %x : f32[4]
// CHECK-NEXT:   %y = nn.mul %halved, %gate : f32[4]
// CHECK-NEXT:   func.return %y :

// -----

func.func @log_softmax(%x: !nn.tensor<f32[2, 5]>) -> (!nn.tensor<f32[2, 5]>, !nn.tensor<f32[2, 5]>) {
  %peak = nn.reduce %x {kind = max, axes = [1]} : f32[2, 1]
  %shifted = nn.sub %x, %peak : f32[2, 5]
  %powers = nn.exp %shifted : f32[2, 5]
  %along = nn.reduce %powers {kind = sum, axes = [1]} : f32[2, 1]
  %log = nn.log %along : f32[2, 1]
  %y = nn.sub %shifted, %log : f32[2, 5]
  %across = nn.reduce %powers {kind = sum, axes = [0]} : f32[1, 5]
  %other = nn.log %across : f32[1, 5]
  %mismatched = nn.sub %shifted, %other : f32[2, 5]
  func.return %y, %mismatched : !nn.tensor<f32[2, 5]>, !nn.tensor<f32[2, 5]>
}
// CHECK-LABEL: @log_softmax(
// CHECK-NOT:    %log =
// CHECK:        nn.log1p
// CHECK:        %mismatched = nn.sub %shifted, %other

// -----

func.func @log_softmax_of_wide_rows(%x: !nn.tensor<f32[2, 50]>) -> !nn.tensor<f32[2, 50]> {
  %peak = nn.reduce %x {kind = max, axes = [1]} : f32[2, 1]
  %shifted = nn.sub %x, %peak : f32[2, 50]
  %powers = nn.exp %shifted : f32[2, 50]
  %total = nn.reduce %powers {kind = sum, axes = [1]} : f32[2, 1]
  %log = nn.log %total : f32[2, 1]
  %y = nn.sub %shifted, %log : f32[2, 50]
  func.return %y : !nn.tensor<f32[2, 50]>
}
// CHECK-LABEL: @log_softmax_of_wide_rows(
// CHECK-NEXT:   %y = nn.log_softmax %x : f32[2, 50]

// -----

func.func @rms_norm(%x: !nn.tensor<f32[5, 5]>, %z: !nn.tensor<f32[5, 5]>) -> (!nn.tensor<f32[5, 5]>, !nn.tensor<f32[5, 5]>, !nn.tensor<f32[5, 5]>) {
  %epsilon = nn.constant [0.25] : f32[]
  %square = nn.mul %x, %x : f32[5, 5]
  %mean = nn.reduce %square {kind = mean, axes = [1]} : f32[5, 1]
  %shifted = nn.add %mean, %epsilon : f32[5, 1]
  %root = nn.sqrt %shifted : f32[5, 1]
  %y = nn.div %x, %root : f32[5, 5]
  %other_tensor = nn.div %z, %root : f32[5, 5]
  %column_mean = nn.reduce %square {kind = mean, axes = [0]} : f32[1, 5]
  %column_shifted = nn.add %column_mean, %epsilon : f32[1, 5]
  %column_root = nn.sqrt %column_shifted : f32[1, 5]
  %other_axis = nn.div %x, %column_root : f32[5, 5]
  func.return %y, %other_tensor, %other_axis : !nn.tensor<f32[5, 5]>, !nn.tensor<f32[5, 5]>, !nn.tensor<f32[5, 5]>
}
// CHECK-LABEL: @rms_norm(
// CHECK:        %y = nn.rms_norm %x {epsilon = 0.25} : f32[5, 5]
// CHECK:        %other_tensor = nn.div %z, %root
// CHECK:        %other_axis = nn.div %x, %column_root

// -----

func.func @gelu_with_erfc(%x: !nn.tensor<f32[4]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f32[4]>) {
  %half = nn.constant [0.5] : f32[]
  %root = nn.constant [0.70710678] : f32[]
  %a = nn.mul %half, %x : f32[4]
  %negated = nn.neg %x : f32[4]
  %b = nn.mul %negated, %root : f32[4]
  %gate = nn.erfc %b : f32[4]
  %gelu = nn.mul %a, %gate : f32[4]
  %c = nn.mul %half, %x : f32[4]
  %d = nn.mul %x, %root : f32[4]
  %mirrored = nn.erfc %d : f32[4]
  %other = nn.mul %c, %mirrored : f32[4]
  func.return %gelu, %other : !nn.tensor<f32[4]>, !nn.tensor<f32[4]>
}
// CHECK-LABEL: @gelu_with_erfc(
// CHECK:        %gelu = nn.gelu %x : f32[4]
// CHECK:        %other = nn.mul %c, %mirrored

// -----

func.func @scaled_before_centring(%x: !nn.tensor<f32[4, 4]>, %scale: !nn.tensor<f32[4]>, %bias: !nn.tensor<f32[4]>) -> (!nn.tensor<f32[4, 4]>, !nn.tensor<f32[4, 4]>) {
  %one = nn.constant [1.0] : f32[]
  %mean = nn.reduce %x {kind = mean, axes = [1]} : f32[4, 1]
  %d = nn.sub %x, %mean : f32[4, 4]
  %square = nn.mul %d, %d : f32[4, 4]
  %variance = nn.reduce %square {kind = mean, axes = [1]} : f32[4, 1]
  %shifted = nn.add %variance, %one : f32[4, 1]
  %root = nn.sqrt %shifted : f32[4, 1]
  %inverse = nn.div %one, %root : f32[4, 1]
  %factor = nn.mul %inverse, %scale : f32[4, 4]
  %scaled = nn.mul %x, %factor : f32[4, 4]
  %offset = nn.mul %mean, %factor : f32[4, 4]
  %shift = nn.sub %bias, %offset : f32[4, 4]
  %norm = nn.add %scaled, %shift : f32[4, 4]
  %wrong_sign = nn.add %bias, %offset : f32[4, 4]
  %other = nn.add %scaled, %wrong_sign : f32[4, 4]
  func.return %norm, %other : !nn.tensor<f32[4, 4]>, !nn.tensor<f32[4, 4]>
}
// CHECK-LABEL: @scaled_before_centring(
// CHECK:        %[[UNIT:.*]] = nn.layer_norm %x {epsilon = 1.0}
// CHECK-NEXT:   %[[SCALED:.*]] = nn.mul %[[UNIT]], %scale
// CHECK-NEXT:   %norm = nn.add %[[SCALED]], %bias
// CHECK:        %other = nn.add %scaled, %wrong_sign
