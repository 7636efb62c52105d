// RUN: nnopt %s -O2 --target cortex-m4 --emit loop | nnopt - | filecheck %s
// RUN: nnopt %s -O2 --target cortex-m4 --emit llvm | filecheck %s --check-prefix=LLVM
// RUN: nnopt %s -O2 --target cortex-m4 --emit llvm-ir | filecheck %s --check-prefix=DSP
// RUN: nnopt %s -O2 --target cortex-m3 --emit loop | filecheck %s --check-prefix=M3

func.func @main(%x: !nn.tensor<i8[1, 3, 4, 4]>, %v: !nn.tensor<i8[1, 4]>, %other: !nn.tensor<i8[4, 2]>) -> (!nn.tensor<i32[1, 3, 3, 2]>, !nn.tensor<i32[1, 2]>, !nn.tensor<i32[1, 3]>, !nn.tensor<i32[1, 2]>) {
  %filters = nn.constant [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16] : i8[2, 4, 1, 2]
  %w = nn.constant [1, 2, 3, 4, 5, 6, 7, -8] : i8[4, 2]
  %lowest = nn.constant [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, -128] : i8[4, 3]
  %two = nn.constant [100, 200] : i32[2]
  %three = nn.constant [100, 200, 300] : i32[3]
  %a = nn.conv %x, %filters {strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true, widening = true} : i32[1, 3, 3, 2]
  %b = nn.matmul %v, %w, %two {widening = true} : i32[1, 2]
  %c = nn.matmul %v, %lowest, %three {widening = true} : i32[1, 3]
  %d = nn.matmul %v, %other {widening = true} : i32[1, 2]
  func.return %a, %b, %c, %d : !nn.tensor<i32[1, 3, 3, 2]>, !nn.tensor<i32[1, 2]>, !nn.tensor<i32[1, 3]>, !nn.tensor<i32[1, 2]>
}

// Only the copy reads the windows.
// CHECK-LABEL: loop.kernel @conv1x2(
// CHECK:       %[[PATCHES:.*]] = loop.alloc : i16[2, 2, 3, 2]
// CHECK:       loop.load %x[0, tile, kw_copy + row_copy, {{.*}}]
// CHECK:       loop.for [panel < 1 microkernel, lane < 2, tile_row < 3] {
// CHECK-NEXT:    loop.reduce add [step < 2, byte < 4] : i32 {
// CHECK-NEXT:      loop.load %[[PATCHES]][step, byte mod 2, tile_row, byte floordiv 2]

// One row is read in place. The bias lets the sums be scaled, and the epilogue shifts them back.
// CHECK-LABEL: loop.kernel @matmul(
// CHECK-SAME:  i16[1, 1, 2, 2]
// CHECK-NEXT:  scaled_microkernel(
// CHECK-NOT:   loop.alloc : i16
// CHECK:       loop.compute shr

// A weight of -128 has no room for a borrow.
// CHECK-LABEL: loop.kernel @matmul_v2(
// CHECK-NEXT:  , microkernel(

// Weights that are not constant cannot be packed.
// CHECK-LABEL: loop.kernel @matmul_v3(
// CHECK-NOT:   microkernel

// The stage that can be stored defines a microkernel in plain arithmetic.
// LLVM:     llvm.call @nnopt.microkernel.3.2.2.i16.plain(
// LLVM-NOT: llvm.arm
// LLVM-NOT: machine_code

// DSP: call i32 @llvm.arm.sxtb16(
// DSP: define internal void @nnopt.microkernel.3.2.2.i16.plain({{.*}} prologue [
// DSP: define internal void @nnopt.microkernel.1.2.1.i8.scaled({{.*}} prologue [

// M3-NOT: microkernel
