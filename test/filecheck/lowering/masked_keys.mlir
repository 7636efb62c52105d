// RUN: nnopt %s -p fuse,chain --target x86-64-v4 --threads 1 --emit loop | nnopt - | filecheck %s

func.func @main(%q: !nn.tensor<f32[512, 32]>, %k: !nn.tensor<f32[32, 512]>, %v: !nn.tensor<f32[512, 32]>, %mask: !nn.tensor<f32[512, 512]>) -> (!nn.tensor<f32[512, 32]>, !nn.tensor<f32[512, 32]>) {
  %0 = nn.matmul %q, %k : f32[512, 512]
  %1 = nn.add %0, %mask : f32[512, 512]
  %2 = nn.softmax %1 {axis = 1} : f32[512, 512]
  %3 = nn.matmul %2, %v : f32[512, 32]

  %4 = nn.matmul %v, %k : f32[512, 512]
  %5 = nn.div %mask, %4 : f32[512, 512]
  %6 = nn.softmax %5 {axis = 1} : f32[512, 512]
  %7 = nn.matmul %6, %q : f32[512, 32]
  func.return %3, %7 : !nn.tensor<f32[512, 32]>, !nn.tensor<f32[512, 32]>
}

// A score that rises with its product can be bounded, so each tile may leave out vectors of keys.
// CHECK-LABEL: loop.kernel @attention(
// CHECK:         loop.let [masked < 2] =
// CHECK:         loop.let [skipped < 33] =
// CHECK:         loop.reduce fmax [strip{{.*}} < 32 - skipped,

// A bound on a divisor says nothing about the quotient.
// CHECK-LABEL: loop.kernel @attention_v2(
// CHECK-NOT:     loop.let [skipped
// CHECK:       loop.program
