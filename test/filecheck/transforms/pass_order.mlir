// RUN: nnopt %s -p fuse,fold | filecheck %s
// RUN: nnopt %s -p fold,fuse | filecheck %s
// RUN: nnopt %s -p fuse | nnopt - -p fold,fuse,fuse | filecheck %s

// Folding sees through groups, so the result is the same whichever of the two passes comes first.

func.func @main(%x: !nn.tensor<f32[3, 1]>) -> !nn.tensor<f32[3, 2]> {
  %w = nn.constant [1.0, -3.0] : f32[1, 2]
  %s = nn.constant [2.0, -4.0] : f32[2]
  %product = nn.matmul %x, %w : f32[3, 2] loc("dense")
  %scaled = nn.mul %product, %s : f32[3, 2] loc("scale")
  %relu = nn.relu %scaled : f32[3, 2] loc("relu")
  func.return %relu : !nn.tensor<f32[3, 2]>
}
// CHECK-LABEL: @main(
// CHECK-NEXT:   %0 = nn.constant [2.0, 12.0] : f32[1, 2]
// CHECK-NEXT:   %1 = nn.fused : f32[3, 2] {
// CHECK-NEXT:     %scaled = nn.matmul %x, %0 : f32[3, 2] loc(fused["dense", "scale"])
// CHECK-NEXT:     %relu = nn.relu %scaled : f32[3, 2] loc("relu")
// CHECK-NEXT:     nn.yield %relu
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return %1 :
