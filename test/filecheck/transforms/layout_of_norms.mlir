// RUN: nnopt %s -p "layout{lanes=1}" | filecheck %s

func.func @main(%x: !nn.tensor<f32[1, 8, @t]>, %w: !nn.tensor<f32[8, 8, 1]>) -> (!nn.tensor<f32[1, 8, @t]>, !nn.tensor<f32[1, 8, @t]>) {
  // A signal that is channels-last stays so through a norm over time.
  // CHECK: nn.conv
  // CHECK-NOT: nn.transpose
  // CHECK: nn.reduce {{.*}} axes = [1]} : f64[1, 1, 8]
  // CHECK-NOT: nn.transpose
  // CHECK: nn.conv
  %0 = nn.conv %x, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 8, @t]
  %1 = nn.layer_norm %0 {epsilon = 1.0e-05} : f32[1, 8, @t]
  %2 = nn.conv %1, %w {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 8, @t]

  // Rows that lie in order keep their norm.
  // CHECK: nn.layer_norm %x
  %3 = nn.layer_norm %x {epsilon = 1.0e-05} : f32[1, 8, @t]
  func.return %2, %3 : !nn.tensor<f32[1, 8, @t]>, !nn.tensor<f32[1, 8, @t]>
}
