// RUN: xdsl-opt %s --split-input-file -p nnopt-separate-pools | filecheck %s

func.func @main(%x: !nn.tensor<f32[1, 4, 20, 20]>) -> !nn.tensor<f32[1, 4, 18, 10]> {
  %0 = nn.average_pool %x {strides = [1, 2], pads = [1, 4, 3, 4], dilations = [1, 1], window = [7, 9], counted_pads = [0, 4, 3, 0]} : f32[1, 4, 18, 10]
  func.return %0 : !nn.tensor<f32[1, 4, 18, 10]>
}
// CHECK-LABEL: func.func
// CHECK-NEXT: nn.average_pool %x {counted_pads = [0, 4, 0, 0], window = [1, 9], strides = [1, 2], pads = [0, 4, 0, 4], dilations = [1, 1]} : f32[1, 4, 20, 10]
// CHECK-NEXT: nn.average_pool {{.*}} {counted_pads = [0, 0, 3, 0], window = [7, 1], strides = [1, 1], pads = [1, 0, 3, 0], dilations = [1, 1]}

// -----

// A small window, and windows that do not overlap, would save nothing. Integers would round twice.
func.func @main(%x: !nn.tensor<f32[1, 4, 20, 20]>, %n: !nn.tensor<i32[1, 4, 20, 20]>) -> (!nn.tensor<f32[1, 4, 18, 18]>, !nn.tensor<f32[1, 4, 2, 2]>, !nn.tensor<i32[1, 4, 12, 12]>) {
  %0 = nn.max_pool %x {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], window = [3, 3]} : f32[1, 4, 18, 18]
  %1 = nn.max_pool %x {strides = [10, 10], pads = [0, 0, 0, 0], dilations = [1, 1], window = [10, 10]} : f32[1, 4, 2, 2]
  %2 = nn.average_pool %n {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], window = [9, 9], counted_pads = [0, 0, 0, 0]} : i32[1, 4, 12, 12]
  func.return %0, %1, %2 : !nn.tensor<f32[1, 4, 18, 18]>, !nn.tensor<f32[1, 4, 2, 2]>, !nn.tensor<i32[1, 4, 12, 12]>
}
// CHECK-LABEL: func.func
// CHECK-NEXT: window = [3, 3]
// CHECK-NEXT: window = [10, 10]
// CHECK-NEXT: window = [9, 9]
