// RUN: python %S/../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p fold,fuse | filecheck %s
// RUN: nnopt %t.mlir -p 'fold{widen=true}' | filecheck %s --check-prefix WIDE

func.func @main(%x: !nn.tensor<f32[4, 64]>, %i: !nn.tensor<i64[3]>) -> (!nn.tensor<f32[4, 32]>, !nn.tensor<f32[3, 64]>, !nn.tensor<f32[4, 64]>) {
  %w = nn.constant "w" : f16[32, 64]
  %wide = nn.cast %w {to = f32} : f32[32, 64]
  %turned = nn.transpose %wide {order = [1, 0]} : f32[64, 32]
  %dense = nn.matmul %x, %turned : f32[4, 32]
  %rows = nn.gather %wide, %i {axis = 0} : f32[3, 64]
  %v = nn.constant "v" : f16[64, 64]
  %both = nn.cast %v {to = f32} : f32[64, 64]
  %product = nn.matmul %x, %both : f32[4, 64]
  %other = nn.matmul %both, %both : f32[64, 64]
  %mixed = nn.matmul %product, %other : f32[4, 64]
  func.return %dense, %rows, %mixed : !nn.tensor<f32[4, 32]>, !nn.tensor<f32[3, 64]>, !nn.tensor<f32[4, 64]>
}

// The transpose folds in f16, and the cast joins the product's kernel.
// CHECK: %[[W:.*]] = nn.constant {{.*}} : f16[64, 32]
// CHECK: nn.fused
// CHECK-NEXT: %[[CAST:.*]] = nn.cast %[[W]]
// CHECK-NEXT: nn.matmul %x, %[[CAST]]

// A lookup widens only the rows that it picks.
// CHECK: nn.gather %w, %i {axis = 0} : f16[3, 64]
// CHECK-NEXT: nn.cast

// Weights that another kind of reader needs in float32 are widened once, for all.
// CHECK: nn.constant "v{{.*}}" : f32[64, 64]
// CHECK-NOT: nn.cast

// WIDE-NOT: f16[
