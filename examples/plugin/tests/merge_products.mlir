// RUN: nnopt %s --plugin %S/../merge_products.py -p merge-products --split-input-file | filecheck %s

func.func @main(%x: !nn.tensor<f32[@rows, 2]>) -> (!nn.tensor<f32[@rows, 1]>, !nn.tensor<f32[@rows, 2]>) {
  %wq = nn.constant [1.0, 2.0] : f32[2, 1]
  %q = nn.matmul %x, %wq : f32[@rows, 1] loc("q")
  %relu = nn.relu %q : f32[@rows, 1] loc("relu")
  %wk = nn.constant [3.0, 4.0, 5.0, 6.0] : f32[2, 2]
  %k = nn.matmul %x, %wk : f32[@rows, 2] loc("k")
  func.return %relu, %k : !nn.tensor<f32[@rows, 1]>, !nn.tensor<f32[@rows, 2]>
}
// CHECK:      [[W:%.*]] = nn.constant [1.0, 3.0, 4.0, 2.0, 5.0, 6.0] : f32[2, 3]
// CHECK-NEXT: [[BOTH:%.*]] = nn.matmul %x, [[W]] : f32[@rows, 3] loc(fused["q", "k"])
// CHECK-NEXT: nn.slice [[BOTH]] {starts = [0, 0], {{.*}} : f32[@rows, 1] loc("q")
// CHECK-NEXT: nn.relu
// CHECK-NEXT: nn.slice [[BOTH]] {starts = [0, 1], {{.*}} : f32[@rows, 2] loc("k")
// CHECK-NEXT: func.return

// -----

// Products of other inputs, or with weights that are not constants, stay apart.
func.func @main(%x: !nn.tensor<f32[1, 1]>, %y: !nn.tensor<f32[1, 1]>) -> (!nn.tensor<f32[1, 1]>, !nn.tensor<f32[1, 1]>, !nn.tensor<f32[1, 1]>) {
  %w = nn.constant [2.0] : f32[1, 1]
  %a = nn.matmul %x, %w : f32[1, 1]
  %b = nn.matmul %y, %w : f32[1, 1]
  %c = nn.matmul %x, %y : f32[1, 1]
  func.return %a, %b, %c : !nn.tensor<f32[1, 1]>, !nn.tensor<f32[1, 1]>, !nn.tensor<f32[1, 1]>
}
// CHECK:      %a = nn.matmul %x, %w
// CHECK-NEXT: %b = nn.matmul %y, %w
// CHECK-NEXT: %c = nn.matmul %x, %y
