// RUN: nnopt %s -p 'dot-operands{family=vnni}' | filecheck %s --check-prefixes CHECK,VNNI
// RUN: nnopt %s -p 'dot-operands{family=pmadd}' | filecheck %s --check-prefixes CHECK,PMADD
// RUN: nnopt %s -p dot-operands --target cortex-m4 | filecheck %s --check-prefixes CHECK,VNNI

func.func @main(%q: !nn.tensor<i8[@m, 2, 4]>, %by_block: !nn.tensor<f32[@m, 2, 1]>, %row: !nn.tensor<i8[@m, 8]>, %by_row: !nn.tensor<f32[@m, 1]>) -> (!nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>) {
  %codes = nn.constant [0, 1, 2, 3, 4, 5, 6, 7, 248, 249, 250, 251, 252, 253, 254, 255] : ui8[2, 2, 4]
  %scales = nn.constant [1.0, 1.0, 3.0, 3.0] : f32[2, 2]
  %zero = nn.constant [128] : ui8[]

  // Scales that repeat along the sum leave it.
  // CHECK: [1.0, 3.0] : f32[2, 1]
  // `pmaddubsw` would saturate on whole bytes, so the input is widened for `pmaddwd`.
  // VNNI-NOT: i16
  // PMADD: nn.cast {{.*}} : i16[@m, 2, 4]
  // CHECK: nn.block_matmul {{.*}} {bits = 8}
  %0 = nn.dequantize %q, %by_block : f32[@m, 2, 4]
  %1 = nn.reshape %0 {shape = [@m, 8]} : f32[@m, 8]
  %2 = nn.packed_matmul %1, %codes, %scales, %zero {bits = 8} : f32[@m, 2]

  // With one scale for a row too, it is a plain product.
  // CHECK-NOT: nn.block_matmul
  // CHECK: nn.matmul {{.*}} {widening = true} : i32[@m, 2]
  %3 = nn.dequantize %row, %by_row : f32[@m, 8]
  %4 = nn.packed_matmul %3, %codes, %scales, %zero {bits = 8} : f32[@m, 2]
  func.return %2, %4 : !nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>
}
