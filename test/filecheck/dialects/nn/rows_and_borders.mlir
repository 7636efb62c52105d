// RUN: nnopt %s | nnopt - | filecheck %s

// Ops that take one pass over a row, or that repeat a tensor's own elements.

func.func @main(%x: !nn.tensor<f32[@n, 9]>) -> (!nn.tensor<f32[@n, 9]>, !nn.tensor<f32[@n, 2]>) {
  %norm = nn.rms_norm %x {epsilon = 1.0e-06} : f32[@n, 9]
  %logs = nn.log_softmax %norm : f32[@n, 9]
  %wide = nn.extend %x {pads = [0, 1, 0, 2], border = reflect} : f32[@n, 12]
  %twice = nn.repeat %wide {counts = [1, 2]} : f32[@n, 24]
  %range = nn.extremes %twice {axis = 1} : f32[@n, 2]
  func.return %logs, %range : !nn.tensor<f32[@n, 9]>, !nn.tensor<f32[@n, 2]>
}

// CHECK:        %norm = nn.rms_norm %x {epsilon = 1.0e-06} : f32[@n, 9]
// CHECK-NEXT:   %logs = nn.log_softmax %norm : f32[@n, 9]
// CHECK-NEXT:   %wide = nn.extend %x {pads = [0, 1, 0, 2], border = reflect} : f32[@n, 12]
// CHECK-NEXT:   %twice = nn.repeat %wide {counts = [1, 2]} : f32[@n, 24]
// CHECK-NEXT:   %range = nn.extremes %twice {axis = 1} : f32[@n, 2]
