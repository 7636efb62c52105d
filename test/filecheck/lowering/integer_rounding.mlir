// RUN: nnopt %s -p integer-rounding --emit loop | filecheck %s
// RUN: nnopt %s -O2 --target riscv32 --emit loop | filecheck %s --check-prefix=SOFT
// RUN: nnopt %s -O2 --target cortex-m4f --emit loop | filecheck %s --check-prefix=HARD

func.func @main(%a: !nn.tensor<i32[2]>, %b: !nn.tensor<i32[3]>, %c: !nn.tensor<i32[4]>, %given: !nn.tensor<f32[4]>) -> (!nn.tensor<i8[2]>, !nn.tensor<i8[3]>, !nn.tensor<i8[4]>) {
  %small = nn.constant [0.001, 0.0] : f32[2]
  %x = nn.requantize %a, %small {to = i8, scale = 1.0, zero_point = 3, low = -128, high = 127} : i8[2]
  %large = nn.constant [0.001, 0.75, 0.002] : f32[3]
  %y = nn.requantize %b, %large {to = i8, scale = 1.0, zero_point = 3, low = -128, high = 127} : i8[3]
  %z = nn.requantize %c, %given {to = i8, scale = 1.0, zero_point = 3, low = -128, high = 127} : i8[4]
  func.return %x, %y, %z : !nn.tensor<i8[2]>, !nn.tensor<i8[3]>, !nn.tensor<i8[4]>
}

// Only the multiplier's bits are used.
// CHECK-LABEL: loop.kernel @requantize(
// CHECK:         loop.for
// CHECK-NOT:     : f32
// CHECK:         loop.compute mul {{.*}} : ui64
// CHECK-NOT:     : f32
// CHECK:         loop.store

// A multiplier of a half or more is left alone, and so is one that is not a constant.
// CHECK-LABEL: loop.kernel @requantize_v2(
// CHECK:         loop.compute mul {{.*}} : f32
// CHECK-LABEL: loop.kernel @requantize_v3(
// CHECK:         loop.compute mul {{.*}} : f32

// SOFT: ui64
// HARD-NOT: ui64
