// RUN: nnopt %s -p dot-operands --target x86-64-v3 | filecheck %s
// RUN: nnopt %s -O2 --threads 1 --target x86-64-v3 --emit loop | filecheck %s --check-prefix LOOP

func.func @main(%q: !nn.tensor<i8[@m, 2, 8]>, %by_block: !nn.tensor<f32[@m, 2, 1]>, %by_element: !nn.tensor<f32[@m, 2, 8]>) -> (!nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>) {
  %codes = nn.constant [16, 50, 84, 118, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255] : ui8[2, 2, 4]
  %scales = nn.constant [1.0, 2.0, 3.0, 4.0] : f32[2, 2]
  %zero = nn.constant [8] : ui8[]

  // Weights 0 to 3 move to the low halves of the word's bytes, and 4 to 7 to the high ones.
  // CHECK: nn.constant [64, 81, 98, 115, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 240, 240]
  // CHECK: nn.block_matmul
  %0 = nn.dequantize %q, %by_block : f32[@m, 2, 8]
  %1 = nn.reshape %0 {shape = [@m, 16]} : f32[@m, 16]
  %2 = nn.packed_matmul %1, %codes, %scales, %zero {bits = 4} : f32[@m, 2]

  // A scale that changes within a block cannot leave the sum.
  // CHECK-NOT: nn.block_matmul
  // CHECK: nn.packed_matmul
  %3 = nn.dequantize %q, %by_element : f32[@m, 2, 8]
  %4 = nn.reshape %3 {shape = [@m, 16]} : f32[@m, 16]
  %5 = nn.packed_matmul %4, %codes, %scales, %zero {bits = 4} : f32[@m, 2]
  func.return %2, %5 : !nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>
}

// LOOP-LABEL: loop.kernel @block_matmul(
// LOOP: loop.reduce add [group < 2] : f32
// LOOP: loop.reduce add [field < 2 unroll, word < 4 dot16] : i32
