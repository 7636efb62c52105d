// RUN: nnopt %s | nnopt - | filecheck %s

// The narrow types are stored, moved and converted.

func.func @main(%x: !nn.tensor<f8E4M3FN[2, 3]>) -> !nn.tensor<bf16[3, 2]> {
  %half = nn.constant [1.5, -0.25] : f16[2]
  %nibbles = nn.constant [-8, 7] : i4[2]
  %crumbs = nn.constant [0, 3] : ui2[2]
  %moved = nn.transpose %x {order = [1, 0]} : f8E4M3FN[3, 2]
  %bits = nn.bitcast %moved {to = ui8} : ui8[3, 2]
  %wider = nn.cast %moved {to = bf16} : bf16[3, 2]
  func.return %wider : !nn.tensor<bf16[3, 2]>
}

// CHECK:      func.func @main(%x: !nn.tensor<f8E4M3FN[2, 3]>) -> !nn.tensor<bf16[3, 2]> {
// CHECK-NEXT:   %half = nn.constant [1.5, -0.25] : f16[2]
// CHECK-NEXT:   %nibbles = nn.constant [-8, 7] : i4[2]
// CHECK-NEXT:   %crumbs = nn.constant [0, 3] : ui2[2]
// CHECK-NEXT:   %moved = nn.transpose %x {order = [1, 0]} : f8E4M3FN[3, 2]
// CHECK-NEXT:   %bits = nn.bitcast %moved {to = ui8} : ui8[3, 2]
// CHECK-NEXT:   %wider = nn.cast %moved {to = bf16} : bf16[3, 2]
// CHECK-NEXT:   func.return %wider : !nn.tensor<bf16[3, 2]>
// CHECK-NEXT: }
