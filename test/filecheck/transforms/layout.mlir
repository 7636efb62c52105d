// RUN: xdsl-opt %s --split-input-file -p "nnopt-layout{lanes=1}" | filecheck %s

// The transposes between the window ops cancel, and the constant is rearranged at compile time.
func.func @whole_chain(%x: !nn.tensor<f32[@n, 8, 5, 6]>, %w: !nn.tensor<f32[2, 8, 3, 3]>) -> !nn.tensor<f32[@n, 2, 4, 5]> {
  %scale = nn.constant [1.0, -2.0] : f32[2, 1, 1]
  %conv = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[@n, 2, 5, 6] loc("conv")
  %scaled = nn.mul %conv, %scale : f32[@n, 2, 5, 6] loc("scale")
  %pool = nn.max_pool %scaled {window = [2, 2], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1]} : f32[@n, 2, 4, 5] loc("pool")
  func.return %pool : !nn.tensor<f32[@n, 2, 4, 5]>
}
// CHECK-LABEL: @whole_chain(
// CHECK-NEXT:   %0 = nn.transpose %x {order = [0, 2, 3, 1]} : f32[@n, 5, 6, 8]
// CHECK-NEXT:   %1 = nn.conv %0, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[@n, 5, 6, 2] loc("conv")
// CHECK-NEXT:   %2 = nn.constant [1.0, -2.0] : f32[1, 1, 1, 2]
// CHECK-NEXT:   %3 = nn.mul %1, %2 : f32[@n, 5, 6, 2] loc("scale")
// CHECK-NEXT:   %4 = nn.max_pool %3 {window = [2, 2], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[@n, 4, 5, 2] loc("pool")
// CHECK-NEXT:   %pool = nn.transpose %4 {order = [0, 3, 1, 2]} : f32[@n, 2, 4, 5]
// CHECK-NEXT:   func.return %pool :

// -----

func.func @already_channels_last(%x: !nn.tensor<f32[1, 5, 6, 8]>, %w: !nn.tensor<f32[2, 8, 3, 3]>) -> !nn.tensor<f32[1, 5, 6, 2]> {
  %conv = nn.conv %x, %w {channels_last = true, strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[1, 5, 6, 2]
  %relu = nn.relu %conv : f32[1, 5, 6, 2]
  func.return %relu : !nn.tensor<f32[1, 5, 6, 2]>
}
// CHECK-LABEL: @already_channels_last(
// CHECK-NEXT:   %conv = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 5, 6, 2]
// CHECK-NEXT:   %relu = nn.relu %conv : f32[1, 5, 6, 2]
// CHECK-NEXT:   func.return %relu :

// -----

func.func @axes_follow(%x: !nn.tensor<f32[2, 3, 5, 6]>, %v: !nn.tensor<f32[3]>) -> !nn.tensor<f32[2, 1, 4, 1]> {
  %pool = nn.max_pool %x {window = [2, 2], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1]} : f32[2, 3, 4, 5]
  %norm = nn.batch_norm %pool, %v, %v, %v, %v {axis = 1, epsilon = 0.5} : f32[2, 3, 4, 5]
  %joined = nn.concat %norm, %pool {axis = 1} : f32[2, 6, 4, 5]
  %padded = nn.pad %joined {pads = [0, 1, 2, 3, 4, 5, 6, 7]} : f32[6, 12, 12, 15]
  %part = nn.slice %padded {starts = [0, 1, 2, 3], sizes = [2, 3, 4, 5], steps = [1, 2, 1, 1]} : f32[2, 3, 4, 5]
  %soft = nn.softmax %part {axis = 2} : f32[2, 3, 4, 5]
  %sum = nn.reduce %soft {kind = sum, axes = [1, 3]} : f32[2, 1, 4, 1]
  func.return %sum : !nn.tensor<f32[2, 1, 4, 1]>
}
// CHECK-LABEL: @axes_follow(
// CHECK-NEXT:   %0 = nn.transpose %x {order = [0, 2, 3, 1]} : f32[2, 5, 6, 3]
// CHECK-NEXT:   %1 = nn.max_pool %0 {window = [2, 2], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[2, 4, 5, 3]
// CHECK-NEXT:   %2 = nn.batch_norm %1, %v, %v, %v, %v {axis = 3, epsilon = 0.5} : f32[2, 4, 5, 3]
// CHECK-NEXT:   %3 = nn.concat %2, %1 {axis = 3} : f32[2, 4, 5, 6]
// CHECK-NEXT:   %4 = nn.pad %3 {pads = [0, 2, 3, 1, 4, 6, 7, 5]} : f32[6, 12, 15, 12]
// CHECK-NEXT:   %5 = nn.slice %4 {starts = [0, 2, 3, 1], sizes = [2, 4, 5, 3], steps = [1, 1, 1, 2]} : f32[2, 4, 5, 3]
// CHECK-NEXT:   %6 = nn.softmax %5 {axis = 1} : f32[2, 4, 5, 3]
// CHECK-NEXT:   %7 = nn.reduce %6 {kind = sum, axes = [2, 3]} : f32[2, 4, 1, 1]
// CHECK-NEXT:   %sum = nn.reshape %7 {shape = [2, 1, 4, 1]} : f32[2, 1, 4, 1]
// CHECK-NEXT:   func.return %sum :

// -----

// Layer norm works on the last axis, and a wider broadcast gives the axes other meanings.
func.func @other_ops_see_the_original_layout(%x: !nn.tensor<f32[2, 3, 5, 6]>, %wide: !nn.tensor<f32[7, 1, 1, 1, 1]>) -> (!nn.tensor<f32[2, 3, 4, 5]>, !nn.tensor<f32[7, 2, 3, 4, 5]>) {
  %pool = nn.max_pool %x {window = [2, 2], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1]} : f32[2, 3, 4, 5]
  %norm = nn.layer_norm %pool {epsilon = 0.5} : f32[2, 3, 4, 5]
  %sum = nn.add %pool, %wide : f32[7, 2, 3, 4, 5]
  func.return %norm, %sum : !nn.tensor<f32[2, 3, 4, 5]>, !nn.tensor<f32[7, 2, 3, 4, 5]>
}
// CHECK-LABEL: @other_ops_see_the_original_layout(
// CHECK-NEXT:   %0 = nn.transpose %x {order = [0, 2, 3, 1]} : f32[2, 5, 6, 3]
// CHECK-NEXT:   %1 = nn.max_pool %0 {window = [2, 2], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[2, 4, 5, 3]
// CHECK-NEXT:   %pool = nn.transpose %1 {order = [0, 3, 1, 2]} : f32[2, 3, 4, 5]
// CHECK-NEXT:   %norm = nn.layer_norm %pool {epsilon = 0.5} : f32[2, 3, 4, 5]
// CHECK-NEXT:   %sum = nn.add %pool, %wide : f32[7, 2, 3, 4, 5]
// CHECK-NEXT:   func.return %norm, %sum :

// -----

func.func @few_channels_are_padded_in_memory(%x: !nn.tensor<f32[1, 3, 5, 6]>, %w: !nn.tensor<f32[2, 3, 3, 3]>, %v: !nn.tensor<f32[4, 2, 3, 3]>) -> !nn.tensor<f32[1, 4, 5, 6]> {
  %first = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[1, 2, 5, 6] loc("first")
  %second = nn.conv %first, %v {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[1, 4, 5, 6] loc("second")
  func.return %second : !nn.tensor<f32[1, 4, 5, 6]>
}
// CHECK-LABEL: @few_channels_are_padded_in_memory(
// CHECK-NEXT:   %0 = nn.pad %x {pads = [0, 0, 1, 1, 0, 0, 1, 1]} : f32[1, 3, 7, 8] loc("first")
// CHECK-NEXT:   %1 = nn.transpose %0 {order = [0, 2, 3, 1]} : f32[1, 7, 8, 3]
// CHECK-NEXT:   %2 = nn.conv %1, %w {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[1, 5, 6, 2] loc("first")
// CHECK-NEXT:   %3 = nn.pad %2 {pads = [0, 1, 1, 0, 0, 1, 1, 0]} : f32[1, 7, 8, 2] loc("second")
// CHECK-NEXT:   %4 = nn.conv %3, %v {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[1, 5, 6, 4] loc("second")
// CHECK-NEXT:   %second = nn.transpose %4 {order = [0, 3, 1, 2]} : f32[1, 4, 5, 6]
// CHECK-NEXT:   func.return %second :

// -----

func.func @depthwise_keeps_its_padding(%x: !nn.tensor<f32[1, 3, 5, 6]>, %w: !nn.tensor<f32[3, 1, 3, 3]>) -> !nn.tensor<f32[1, 3, 5, 6]> {
  %conv = nn.conv %x, %w {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], groups = 3} : f32[1, 3, 5, 6]
  func.return %conv : !nn.tensor<f32[1, 3, 5, 6]>
}
// CHECK-LABEL: @depthwise_keeps_its_padding(
// CHECK-NEXT:   %0 = nn.transpose %x {order = [0, 2, 3, 1]} : f32[1, 5, 6, 3]
// CHECK-NEXT:   %1 = nn.conv %0, %w {groups = 3, strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1], channels_last = true} : f32[1, 5, 6, 3]
// CHECK-NEXT:   %conv = nn.transpose %1 {order = [0, 3, 1, 2]} : f32[1, 3, 5, 6]
// CHECK-NEXT:   func.return %conv :

// -----

// A gather follows only if it keeps the rank, as those of Resize and Pad do.
func.func @gathers(%x: !nn.tensor<f32[1, 8, 5, 6]>, %w: !nn.tensor<f32[4, 8, 1, 1]>, %list: !nn.tensor<i64[7]>, %table: !nn.tensor<i64[2, 3]>) -> (!nn.tensor<f32[1, 4, 7, 6]>, !nn.tensor<f32[1, 4, 2, 3, 6]>) {
  %conv = nn.conv %x, %w {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1]} : f32[1, 4, 5, 6]
  %rows = nn.gather %conv, %list {axis = 2} : f32[1, 4, 7, 6]
  %blocks = nn.gather %conv, %table {axis = 2} : f32[1, 4, 2, 3, 6]
  func.return %rows, %blocks : !nn.tensor<f32[1, 4, 7, 6]>, !nn.tensor<f32[1, 4, 2, 3, 6]>
}
// CHECK-LABEL: @gathers(
// CHECK:        nn.gather %1, %list {axis = 1} : f32[1, 7, 6, 4]
// CHECK:        nn.gather %conv, %table {axis = 2} : f32[1, 4, 2, 3, 6]

// -----

func.func @a_models_own_channels_last_is_followed(%x: !nn.tensor<f32[1, 5, 6, 8]>) -> (!nn.tensor<f32[1, 8, 5, 6]>, !nn.tensor<f32[1, 6, 5, 8]>) {
  %planes = nn.transpose %x {order = [0, 3, 1, 2]} : f32[1, 8, 5, 6]
  %followed = nn.relu %planes : f32[1, 8, 5, 6]
  %other = nn.transpose %x {order = [0, 2, 1, 3]} : f32[1, 6, 5, 8]
  %kept = nn.relu %other : f32[1, 6, 5, 8]
  func.return %followed, %kept : !nn.tensor<f32[1, 8, 5, 6]>, !nn.tensor<f32[1, 6, 5, 8]>
}
// CHECK-LABEL: @a_models_own_channels_last_is_followed(
// CHECK-NEXT:   nn.relu %x : f32[1, 5, 6, 8]
// CHECK:        %kept = nn.relu %other

// -----

func.func @few_channels_that_are_last_already(%x: !nn.tensor<f32[1, 5, 3]>, %w: !nn.tensor<f32[8, 3, 3]>, %v: !nn.tensor<f32[8, 8, 3]>) -> !nn.tensor<f32[1, 5, 8]> {
  %few = nn.conv %x, %w {strides = [1], pads = [2, 0], dilations = [1], channels_last = true} : f32[1, 5, 8]
  %many = nn.conv %few, %v {strides = [1], pads = [1, 1], dilations = [1], channels_last = true} : f32[1, 5, 8]
  func.return %many : !nn.tensor<f32[1, 5, 8]>
}
// CHECK-LABEL: @few_channels_that_are_last_already(
// CHECK-NEXT:   %0 = nn.pad %x {pads = [0, 2, 0, 0, 0, 0]}
// CHECK-NEXT:   %few = nn.conv %0, %w {strides = [1], pads = [0, 0],
// CHECK-NEXT:   %many = nn.conv %few, %v {strides = [1], pads = [1, 1],
