// RUN: nnopt %s -p 'last-position{output=logits}' | filecheck %s

func.func @main(%x: !nn.tensor<f32[1, @n, 2]>) -> (!nn.tensor<f32[1, @n, 2]> {nn.name = "logits"}, !nn.tensor<f32[1, @n, 2]> {nn.name = "cache"}) {
  %w = nn.constant [0.5, -1.0, 3.0, 0.25] : f32[2, 2]
  %cache = nn.matmul %x, %w : f32[1, @n, 2]
  %across = nn.softmax %x {axis = 1} : f32[1, @n, 2]
  %sum = nn.add %cache, %across : f32[1, @n, 2]
  %logits = nn.matmul %sum, %w : f32[1, @n, 2]
  func.return %logits, %cache : !nn.tensor<f32[1, @n, 2]>, !nn.tensor<f32[1, @n, 2]>
}

// The cut stops at what another output needs, and at an op that mixes the positions.
// CHECK: %cache = nn.matmul %x, %w : f32[1, @n, 2]
// CHECK-NEXT: %across = nn.softmax %x
// CHECK-NEXT: nn.slice %cache {{.*}} : f32[1, 1, 2]
// CHECK-NEXT: nn.slice %across {{.*}} : f32[1, 1, 2]
// CHECK-NEXT: nn.add {{.*}} : f32[1, 1, 2]
// CHECK-NEXT: nn.matmul {{.*}} : f32[1, 1, 2]
// CHECK-NEXT: func.return
