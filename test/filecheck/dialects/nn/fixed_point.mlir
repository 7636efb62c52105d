// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s -O1 --emit loop | filecheck %s --check-prefix=LOOP

func.func @main(%x: !nn.tensor<i16[@n, 8]>, %y: !nn.tensor<i32[8]>) -> (!nn.tensor<i16[@n, 8]>, !nn.tensor<i32[8]>) {
  %gate = nn.fixed_point %x {function = sigmoid, whole_bits = 3} : i16[@n, 8]
  %room = nn.fixed_point %y {function = headroom} : i32[8]
  func.return %gate, %room : !nn.tensor<i16[@n, 8]>, !nn.tensor<i32[8]>
}

// CHECK:      %gate = nn.fixed_point %x {function = sigmoid, whole_bits = 3} : i16[@n, 8]
// CHECK-NEXT: %room = nn.fixed_point %y {function = headroom} : i32[8]

// Each function is one kernel, with no float.
// LOOP:     loop.kernel @sigmoid(
// LOOP-NOT:   f32
// LOOP:     loop.kernel @headroom(
