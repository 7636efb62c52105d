// RUN: nnopt %s -p 'prune-channels{lanes=1}' | filecheck %s

func.func @main(%x: !nn.tensor<f32[3, 1]>, %q: !nn.tensor<i32[3, 1]>) -> (!nn.tensor<f32[3, 1]>, !nn.tensor<i32[3, 1]>, !nn.tensor<f32[3, 1]>, !nn.tensor<f32[3, 1]>) {
  %sparse = nn.constant [1.0, 0.0, 0.0, 2.0, 0.0, 0.0, 3.0, 0.0] : f32[1, 8]
  %bias = nn.constant [0.0, 1.0, 2.0, 3.0, -4.0, 5.0, 6.0, 7.0] : f32[8]
  %full = nn.constant [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 10.0] : f32[8, 1]

  // Four constant channels move into a bias, as 2 + 0 + 5 + 70. The fifth carries any NaN.
  // CHECK: %[[W:.*]] = nn.constant [1.0, 0.0, 2.0, 3.0] : f32[1, 4]
  // CHECK: nn.matmul %x, %[[W]], {{.*}} : f32[3, 4] loc("first")
  // CHECK: nn.relu {{.*}} : f32[3, 4]
  // CHECK: %[[BIAS:.*]] = nn.constant [77.0] : f32[1]
  // CHECK: nn.matmul {{.*}}, %[[BIAS]] : f32[3, 1] loc("second")
  %a = nn.matmul %x, %sparse, %bias : f32[3, 8] loc("first")
  %relu = nn.relu %a : f32[3, 8]
  %folded = nn.matmul %relu, %full : f32[3, 1] loc("second")

  // Integers that meet only zeros need not be computed.
  // CHECK: %[[W:.*]] = nn.constant [1, 4, 6, 8] : i32[1, 4]
  // CHECK: nn.matmul %q, %[[W]] : i32[3, 4]
  %counts = nn.constant [1, 2, 3, 4, 5, 6, 7, 8] : i32[1, 8]
  %picks = nn.constant [1, 0, 0, 1, 0, 1, 0, 1] : i32[8, 1]
  %b = nn.matmul %q, %counts : i32[3, 8]
  %picked = nn.matmul %b, %picks : i32[3, 1]

  // Floats that meet only zeros may be infinite.
  // CHECK: nn.matmul %x, %ones : f32[3, 8]
  %ones = nn.constant [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0e+30] : f32[1, 8]
  %first = nn.constant [1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0] : f32[8, 1]
  %c = nn.matmul %x, %ones : f32[3, 8]
  %unread = nn.matmul %c, %first : f32[3, 1]

  // A softmax needs every channel.
  // CHECK: nn.matmul %x, %sparse : f32[3, 8]
  %d = nn.matmul %x, %sparse : f32[3, 8]
  %shares = nn.softmax %d {axis = 1} : f32[3, 8]
  %mixed = nn.matmul %shares, %full : f32[3, 1]
  func.return %folded, %picked, %unread, %mixed : !nn.tensor<f32[3, 1]>, !nn.tensor<i32[3, 1]>, !nn.tensor<f32[3, 1]>, !nn.tensor<f32[3, 1]>
}
