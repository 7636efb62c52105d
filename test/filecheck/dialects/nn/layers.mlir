// RUN: nnopt %s | nnopt - | filecheck %s

// Windows, products, reductions and norms. A parameter with its default value is not printed.

func.func @main(%x: !nn.tensor<f32[@n, 4, @h, 9]>, %w: !nn.tensor<f32[6, 2, 3, 3]>, %b: !nn.tensor<f32[6]>, %v: !nn.tensor<f32[4]>, %m: !nn.tensor<f32[9, 6]>) -> !nn.tensor<f32[@n, 6, (@h + 1) floordiv 2, 7]> {
  %conv = nn.conv %x, %w, %b {groups = 2, strides = [2, 1], pads = [1, 0, 1, 2], dilations = [1, 2]} : f32[@n, 6, (@h + 1) floordiv 2, 7]
  %max = nn.max_pool %x {window = [2, 1], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[@n, 3, @h, 9]
  %average = nn.average_pool %x {counted_pads = [0, 1, 0, 1], window = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[@n, 4, @h, 9]
  %matmul = nn.matmul %x, %m, %b : f32[@n, 4, @h, 6]
  %reduce = nn.reduce %x {kind = mean, axes = [0, 2]} : f32[1, 4, 1, 9]
  %softmax = nn.softmax %x {axis = 1} : f32[@n, 4, @h, 9]
  %layer_norm = nn.layer_norm %x {epsilon = 1.0e-12} : f32[@n, 4, @h, 9]
  %batch_norm = nn.batch_norm %x, %v, %v, %v, %v {axis = 1, epsilon = 0.001} : f32[@n, 4, @h, 9]
  func.return %conv : !nn.tensor<f32[@n, 6, (@h + 1) floordiv 2, 7]>
}

// CHECK-LABEL: @main(
// CHECK-NEXT:   %conv = nn.conv %x, %w, %b {groups = 2, strides = [2, 1], pads = [1, 0, 1, 2], dilations = [1, 2]} : f32[@n, 6, (@h + 1) floordiv 2, 7]
// CHECK-NEXT:   %max = nn.max_pool %x {window = [2, 1], strides = [1, 1], pads = [0, 0, 0, 0], dilations = [1, 1], channels_last = true} : f32[@n, 3, @h, 9]
// CHECK-NEXT:   %average = nn.average_pool %x {counted_pads = [0, 1, 0, 1], window = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : f32[@n, 4, @h, 9]
// CHECK-NEXT:   %matmul = nn.matmul %x, %m, %b : f32[@n, 4, @h, 6]
// CHECK-NEXT:   %reduce = nn.reduce %x {kind = mean, axes = [0, 2]} : f32[1, 4, 1, 9]
// CHECK-NEXT:   %softmax = nn.softmax %x {axis = 1} : f32[@n, 4, @h, 9]
// CHECK-NEXT:   %layer_norm = nn.layer_norm %x {epsilon = 1.0e-12} : f32[@n, 4, @h, 9]
// CHECK-NEXT:   %batch_norm = nn.batch_norm %x, %v, %v, %v, %v {axis = 1, epsilon = 0.001} : f32[@n, 4, @h, 9]
// CHECK-NEXT:   func.return %conv :
