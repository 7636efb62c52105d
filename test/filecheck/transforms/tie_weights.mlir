// RUN: python %S/../with_weights.py %s %t.mlir
// RUN: nnopt %t.mlir -p fold,tie-weights | filecheck %s
// RUN: nnopt %t.mlir -O2 --target x86-64-v3 --emit loop | filecheck %s --check-prefix PACKED

func.func @main(%i: !nn.tensor<i64[8]>) -> (!nn.tensor<f32[8, 64]>, !nn.tensor<f32[8, 32]>) {
  %table = nn.constant "table" : f32[64, 32]
  %rows = nn.gather %table, %i {axis = 0} : f32[8, 32]
  %turned = nn.transpose %table {order = [1, 0]} : f32[32, 64]
  %logits = nn.matmul %rows, %turned : f32[8, 64]
  %other = nn.constant "other" : f32[64, 32]
  %apart = nn.gather %other, %i {axis = 0} : f32[8, 32]
  func.return %logits, %apart : !nn.tensor<f32[8, 64]>, !nn.tensor<f32[8, 32]>
}

// CHECK: nn.gather %{{.*}}, %i {axis = 1} : f32[32, 8]
// CHECK-NEXT: nn.transpose

// A table of the same shape with other values stays.
// CHECK: nn.gather %other, %i {axis = 0}

// PACKED: %[[W:.*]] = loop.constant "table{{.*}}packed"
// PACKED-NOT: loop.constant "table
// PACKED: loop.call @gather({{.*}}%[[W]]
// PACKED: loop.call @matmul({{.*}}%[[W]]
// PACKED: loop.constant "other" : f32[64, 32]
