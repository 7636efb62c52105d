// RUN: python %S/../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p 'fold{widen=true},shrink-weights' | filecheck %s

func.func @main(%x: !nn.tensor<f32[1, 256]>, %many: !nn.tensor<f32[64, 256]>) -> (!nn.tensor<f32[1, 256]>, !nn.tensor<f32[64, 256]>, !nn.tensor<f32[1, 256]>) {
  %w = nn.constant "w" : f16[256, 256]
  %exact = nn.cast %w {to = f32} : f32[256, 256]
  %few = nn.matmul %x, %exact : f32[1, 256]
  %rows = nn.matmul %many, %exact : f32[64, 256]
  %finer = nn.constant "finer" : f32[256, 256]
  %rounds = nn.matmul %x, %finer : f32[1, 256]
  func.return %few, %rows, %rounds : !nn.tensor<f32[1, 256]>, !nn.tensor<f32[64, 256]>, !nn.tensor<f32[1, 256]>
}

// CHECK: %[[FLOATS:.*]] = nn.constant {{.*}} : f32[256, 256]
// CHECK-NEXT: %[[HALVES:.*]] = nn.constant {{.*}} : f16[256, 256]
// CHECK-NEXT: %[[CAST:.*]] = nn.cast %[[HALVES]]
// CHECK-NEXT: nn.matmul %x, %[[CAST]]

// Many rows gain nothing, and other weights need all their bits.
// CHECK-NEXT: nn.matmul %many, %[[FLOATS]]
// CHECK: nn.matmul %x, %finer
