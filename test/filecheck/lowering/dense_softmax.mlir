// RUN: nnopt %s -p fuse,chain --target x86-64-v4 --threads 1 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[512, 32]>) -> !nn.tensor<f32[512, 32]> {
  %first = nn.constant "first" : f32[32, 512]
  %second = nn.constant "second" : f32[512, 32]
  %0 = nn.matmul %x, %first : f32[512, 512]
  %1 = nn.softmax %0 {axis = 1} : f32[512, 512]
  %2 = nn.matmul %1, %second : f32[512, 32]
  func.return %2 : !nn.tensor<f32[512, 32]>
}

// Weights are packed when the model is compiled, so they are not treated as attention's keys.
// CHECK:     loop.kernel
// CHECK-NOT: %keys = loop.alloc
