// RUN: nnopt %s -p dot-operands --target x86-64-v3 | filecheck %s

func.func @main(%q: !nn.tensor<i8[1, 2, 16]>, %steps: !nn.tensor<f32[1, 2, 1]>) -> (!nn.tensor<f32[1, 1]>, !nn.tensor<f32[1, 1]>) {
  %six = nn.constant [63, 0, 0, 0, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : ui8[1, 2, 16]
  %seven = nn.constant [64, 0, 0, 0, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : ui8[1, 2, 16]
  %scales = nn.constant [1.0, 2.0] : f32[1, 2]
  %zero = nn.constant [32] : ui8[]
  %0 = nn.dequantize %q, %steps : f32[1, 2, 16]
  %x = nn.reshape %0 {shape = [1, 32]} : f32[1, 32]

  // Bytes that use only 6 bits become fields of 4 bits, and a word of high bits for each block.
  // CHECK: nn.constant [47, 0, {{.*}} : ui8[1, 2, 8]
  // CHECK: nn.constant [7, 0, {{.*}} : ui8[1, 2, 4]
  // CHECK: nn.block_matmul {{.*}} {bits = 4}
  %1 = nn.packed_matmul %x, %six, %scales, %zero {bits = 8} : f32[1, 1]

  // With a seventh bit, the high ones would not fit.
  // CHECK: nn.block_matmul {{.*}} {bits = 8}
  %2 = nn.packed_matmul %x, %seven, %scales, %zero {bits = 8} : f32[1, 1]
  func.return %1, %2 : !nn.tensor<f32[1, 1]>, !nn.tensor<f32[1, 1]>
}
