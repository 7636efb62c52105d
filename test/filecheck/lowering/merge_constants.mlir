// RUN: nnopt %s -p merge-constants --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2]> {
  %first = nn.constant [0.0, 2.0] : f32[2]
  %equal = nn.constant [0.0, 2.0] : f32[2]
  %other_sign = nn.constant [-0.0, 2.0] : f32[2]
  %0 = nn.mul %x, %first : f32[2]
  %1 = nn.mul %0, %equal : f32[2]
  %2 = nn.mul %1, %other_sign : f32[2]
  func.return %2 : !nn.tensor<f32[2]>
}

// CHECK: %[[FIRST:.*]] = loop.constant [0.0, 2.0]
// CHECK-NOT: loop.constant
// CHECK: loop.call @mul(%x, %[[FIRST]],
// CHECK-NOT: loop.constant
// CHECK: loop.call @mul(%{{.*}}, %[[FIRST]],
// CHECK: loop.constant [-0.0, 2.0]
