// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s --emit linalg | filecheck %s --check-prefix LINALG
// RUN: nnopt %s -O2 --threads 1 --target x86-64-v3 --emit loop | filecheck %s --check-prefix LOOP

func.func @main(%x: !nn.tensor<f32[1, @w, 33]>, %w: !nn.tensor<i16[17, 8, 2]>, %steps: !nn.tensor<f32[8]>, %filters: !nn.tensor<i16[3, 17, 8, 2]>, %cells: !nn.tensor<f32[3, 8]>) -> (!nn.tensor<f32[1, @w, 8]>, !nn.tensor<f32[1, @w, 8]>) {
  %rows = nn.scale_rows %x : i16[1, @w, 36]
  %y = nn.scaled_matmul %rows, %w, %steps, %steps : f32[1, @w, 8]
  %z = nn.scaled_conv %rows, %filters, %cells {strides = [1], pads = [1, 1], dilations = [1], channels_last = true} : f32[1, @w, 8]
  func.return %y, %z : !nn.tensor<f32[1, @w, 8]>, !nn.tensor<f32[1, @w, 8]>
}

// CHECK: %rows = nn.scale_rows %x : i16[1, @w, 36]
// CHECK: %y = nn.scaled_matmul %rows, %w, %steps, %steps : f32[1, @w, 8]
// CHECK: %z = nn.scaled_conv %rows, %filters, %cells {strides = [1], pads = [1, 1], dilations = [1], channels_last = true} : f32[1, @w, 8]

// LINALG: tensor.pad
// LINALG: arith.muli

// The row's own elements need no mask and no selection.
// LOOP-LABEL: loop.kernel @scale_rows(
// LOOP: peel(i2, 33, tail)
// LOOP-SAME: jam(row)
// LOOP-NOT: else 0
// LOOP-LABEL: loop.kernel @matmul_int16(
