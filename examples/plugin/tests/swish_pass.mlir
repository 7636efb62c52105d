// RUN: nnopt %s --plugin %S/../swish.py -p use-swish | filecheck %s

func.func @main(%x: !nn.tensor<f32[4]>, %y: !nn.tensor<f32[4]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f32[4]>, !nn.tensor<f32[4]>) {
  %gate = nn.sigmoid %x : f32[4] loc("gate")
  %swish = nn.mul %gate, %x : f32[4] loc("product")
  // CHECK: %swish = example.swish %x : f32[4] loc(fused["gate", "product"])

  // The gate of another tensor is no swish.
  %other = nn.sigmoid %y : f32[4]
  %gated = nn.mul %x, %other : f32[4]
  // CHECK: %gated = nn.mul %x, %other

  // A sigmoid that is read twice would be computed twice.
  %twice = nn.sigmoid %gated : f32[4]
  %kept = nn.mul %gated, %twice : f32[4]
  // CHECK: %kept = nn.mul %gated, %twice
  func.return %swish, %kept, %twice : !nn.tensor<f32[4]>, !nn.tensor<f32[4]>, !nn.tensor<f32[4]>
}
