// RUN: nnopt %s -p canonicalize | filecheck %s

// A fill of -0.0 is not the default, and its pad is not the same as a pad of 0.0.
func.func @main(%x: !nn.tensor<f32[2]>) -> (!nn.tensor<f32[3]>, !nn.tensor<f32[3]>) {
  %plus = nn.pad %x {pads = [1, 0], fill = 0.0} : f32[3]
  %minus = nn.pad %x {pads = [1, 0], fill = -0.0} : f32[3]
  func.return %plus, %minus : !nn.tensor<f32[3]>, !nn.tensor<f32[3]>
}

// CHECK:      %plus = nn.pad %x {pads = [1, 0]} : f32[3]
// CHECK-NEXT: %minus = nn.pad %x {pads = [1, 0], fill = -0.0} : f32[3]
// CHECK-NEXT: func.return %plus, %minus
