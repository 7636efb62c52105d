// RUN: python %S/../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p strassen | filecheck %s

func.func @main(%x: !nn.tensor<f32[1, 127, 512]>, %few: !nn.tensor<f32[8, 512]>) -> (!nn.tensor<f32[1, 127, 640]>, !nn.tensor<f32[8, 640]>, !nn.tensor<f32[1, 127, 64]>) {
  %w = nn.constant "w" : f32[512, 640]
  %narrow = nn.constant "narrow" : f32[512, 64]
  %large = nn.matmul %x, %w : f32[1, 127, 640] loc("large")
  %short = nn.matmul %few, %w : f32[8, 640]
  %thin = nn.matmul %x, %narrow : f32[1, 127, 64]
  func.return %large, %short, %thin : !nn.tensor<f32[1, 127, 640]>, !nn.tensor<f32[8, 640]>, !nn.tensor<f32[1, 127, 64]>
}

// CHECK: nn.pad {{.*}} : f32[128, 512]
// CHECK: nn.matmul {{.*}} : f32[7, 64, 320] loc("large")

// Few rows, or few columns, do not pay for the sums.
// CHECK: %short = nn.matmul %few, %w
// CHECK: %thin = nn.matmul %x, %narrow
