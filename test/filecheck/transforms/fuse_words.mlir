// RUN: nnopt %s -p fuse | filecheck %s

func.func @main(%a: !nn.tensor<ui8[256, 64]>, %b: !nn.tensor<i8[256, 32]>, %one: !nn.tensor<i8[256, 1]>, %rows: !nn.tensor<i16[4, 8]>, %pairs: !nn.tensor<i16[4, 16, 2]>, %fours: !nn.tensor<i16[2, 16, 4]>) -> (!nn.tensor<i32[64, 32]>, !nn.tensor<i32[64, 1]>, !nn.tensor<i32[4, 16]>, !nn.tensor<i32[4, 16]>) {
  %often = nn.transpose %a {order = [1, 0]} : ui8[64, 256]
  %0 = nn.matmul %often, %b {widening = true} : i32[64, 32]
  %once = nn.transpose %a {order = [1, 0]} : ui8[64, 256]
  %1 = nn.matmul %once, %one {widening = true} : i32[64, 1]
  %by_two = nn.transpose %pairs {order = [0, 2, 1]} : i16[4, 2, 16]
  %2 = nn.reshape %by_two {shape = [8, 16]} : i16[8, 16]
  %3 = nn.matmul %rows, %2 {widening = true} : i32[4, 16]
  %by_four = nn.transpose %fours {order = [0, 2, 1]} : i16[2, 4, 16]
  %4 = nn.reshape %by_four {shape = [8, 16]} : i16[8, 16]
  %5 = nn.matmul %rows, %4 {widening = true} : i32[4, 16]
  func.return %0, %1, %3, %5 : !nn.tensor<i32[64, 32]>, !nn.tensor<i32[64, 1]>, !nn.tensor<i32[4, 16]>, !nn.tensor<i32[4, 16]>
}

// Bytes that many columns read are turned in memory, so that each word holds neighbours.
// CHECK:      func.func
// CHECK-NEXT: %often = nn.transpose
// CHECK-NEXT: nn.matmul %often
// CHECK-NEXT: nn.fused
// CHECK-NEXT: %once = nn.transpose

// A sum reads pairs of i16 where they lie. Longer runs are uneven steps.
// CHECK:      nn.fused
// CHECK-NEXT: %by_two = nn.transpose
// CHECK:      nn.yield
// CHECK-NEXT: }
// CHECK-NEXT: %by_four = nn.transpose
