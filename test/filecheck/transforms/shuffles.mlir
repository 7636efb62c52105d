// RUN: xdsl-opt %s --split-input-file -p nnopt-layout | filecheck %s

func.func @between_convolutions(%x: !nn.tensor<f32[1, 64, 8, 8]>, %v: !nn.tensor<f32[64, 64, 3, 3]>, %w: !nn.tensor<f32[64, 16, 3, 3]>) -> !nn.tensor<f32[1, 64, 7, 7]> {
  %a = nn.conv %x, %v {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[1, 64, 8, 8]
  %b = nn.reshape %a {shape = [1, 16, 2, 2, 8, 8]} : f32[1, 16, 2, 2, 8, 8]
  %c = nn.transpose %b {order = [0, 1, 4, 2, 5, 3]} : f32[1, 16, 8, 2, 8, 2]
  %d = nn.reshape %c {shape = [1, 16, 16, 16]} : f32[1, 16, 16, 16]
  %y = nn.conv %d, %w {strides = [2, 2], pads = [0, 0, 0, 0], dilations = [1, 1]} : f32[1, 64, 7, 7]
  func.return %y : !nn.tensor<f32[1, 64, 7, 7]>
}
// CHECK-LABEL: @between_convolutions(
// CHECK:        nn.conv
// CHECK-NEXT:   nn.reshape
// CHECK-NEXT:   nn.transpose
// CHECK-NEXT:   nn.reshape
// CHECK-NEXT:   nn.conv {{.*}}channels_last = true

// -----

func.func @before_an_output_it_stays(%x: !nn.tensor<f32[1, 64, 8, 8]>, %v: !nn.tensor<f32[64, 64, 3, 3]>) -> !nn.tensor<f32[1, 16, 16, 16]> {
  %a = nn.conv %x, %v {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[1, 64, 8, 8]
  %b = nn.reshape %a {shape = [1, 16, 2, 2, 8, 8]} : f32[1, 16, 2, 2, 8, 8]
  %c = nn.transpose %b {order = [0, 1, 4, 2, 5, 3]} : f32[1, 16, 8, 2, 8, 2]
  %d = nn.reshape %c {shape = [1, 16, 16, 16]} : f32[1, 16, 16, 16]
  func.return %d : !nn.tensor<f32[1, 16, 16, 16]>
}
// CHECK-LABEL: @before_an_output_it_stays(
// CHECK:        %c = nn.transpose %b {order = [0, 1, 4, 2, 5, 3]}
// CHECK-NEXT:   %d = nn.reshape %c

// -----

func.func @tokens_become_an_image(%x: !nn.tensor<f32[1, 64, 32]>, %w: !nn.tensor<f32[64, 32, 3, 3]>) -> (!nn.tensor<f32[1, 64, 3, 3]>, !nn.tensor<f32[1, 32, 4, 16]>) {
  %t = nn.transpose %x {order = [0, 2, 1]} : f32[1, 32, 64]
  %image = nn.reshape %t {shape = [1, 32, 8, 8]} : f32[1, 32, 8, 8]
  %y = nn.conv %image, %w {strides = [2, 2], pads = [0, 0, 0, 0], dilations = [1, 1]} : f32[1, 64, 3, 3]
  %output = nn.reshape %t {shape = [1, 32, 4, 16]} : f32[1, 32, 4, 16]
  func.return %y, %output : !nn.tensor<f32[1, 64, 3, 3]>, !nn.tensor<f32[1, 32, 4, 16]>
}
// CHECK-LABEL: @tokens_become_an_image(
// CHECK:        nn.reshape %x {shape = [1, 8, 8, 32]}
// CHECK-NEXT:   nn.conv
// CHECK:        %output = nn.reshape %t
