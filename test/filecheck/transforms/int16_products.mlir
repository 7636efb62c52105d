// RUN: nnopt %s -p 'int16-products{everywhere=true},fuse' | filecheck %s
// RUN: nnopt %s -p int16-products --target x86-64-v3 | filecheck %s --check-prefix SMALL

func.func @main(%x: !nn.tensor<f32[@m, 2]>, %given: !nn.tensor<f32[2, 2]>) -> (!nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>) {
  %a = nn.constant [0.3, -0.7, -0.9, 0.1] : f32[2, 2]
  %b = nn.constant [-0.2, 0.6, 0.4, -1.1] : f32[2, 2]

  // Two layers share the scaled rows, which are made in the normalization's kernel.
  // CHECK: nn.fused : i16[@m, 4]
  // CHECK-NEXT: nn.layer_norm
  // CHECK-NEXT: nn.mul
  // CHECK-NEXT: nn.scale_rows
  // CHECK-NOT: nn.scale_rows
  // CHECK-COUNT-2: nn.scaled_matmul
  %0 = nn.layer_norm %x {epsilon = 1.0e-05} : f32[@m, 2]
  %1 = nn.matmul %0, %a : f32[@m, 2]
  %2 = nn.matmul %0, %b : f32[@m, 2]

  // Nothing is known of these weights.
  // CHECK: nn.matmul %x, %given
  %3 = nn.matmul %x, %given : f32[@m, 2]
  func.return %1, %2, %3 : !nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>, !nn.tensor<f32[@m, 2]>
}

// SMALL-NOT: nn.scale
