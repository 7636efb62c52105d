// RUN: xdsl-opt %s --split-input-file -p nnopt-canonicalize | filecheck %s

func.func @grouped_heads(%q: !nn.tensor<f32[6, @n, 8]>, %kv: !nn.tensor<f32[2, 1, @t, 8]>) -> !nn.tensor<f32[6, @n, 8]> {
  %copies = nn.broadcast %kv {shape = [2, 3, @t, 8]} : f32[2, 3, @t, 8]
  %k = nn.reshape %copies {shape = [6, @t, 8]} : f32[6, @t, 8]
  %kt = nn.transpose %k {order = [0, 2, 1]} : f32[6, 8, @t]
  %scores = nn.matmul %q, %kt : f32[6, @n, @t]
  %shares = nn.softmax %scores {axis = 2} : f32[6, @n, @t]
  %y = nn.matmul %shares, %k : f32[6, @n, 8]
  func.return %y : !nn.tensor<f32[6, @n, 8]>
}
// CHECK-LABEL: @grouped_heads(
// CHECK-NOT:    nn.broadcast
// CHECK:        %[[SCORES:.*]] = nn.matmul {{.*}} : f32[2, 3, @n, @t]
// CHECK-NEXT:   %[[SHARES:.*]] = nn.softmax %[[SCORES]] {axis = 3}
// CHECK-NEXT:   nn.matmul %[[SHARES]], %kv : f32[2, 3, @n, 8]

// -----

func.func @a_repetition_along_the_sum_stays(%a: !nn.tensor<f32[2, 5, 12]>, %b: !nn.tensor<f32[2, 4, 1, 8]>) -> !nn.tensor<f32[2, 5, 8]> {
  %copies = nn.broadcast %b {shape = [2, 4, 3, 8]} : f32[2, 4, 3, 8]
  %w = nn.reshape %copies {shape = [2, 12, 8]} : f32[2, 12, 8]
  %y = nn.matmul %a, %w : f32[2, 5, 8]
  func.return %y : !nn.tensor<f32[2, 5, 8]>
}
// CHECK-LABEL: @a_repetition_along_the_sum_stays(
// CHECK:        nn.matmul %a, %w
