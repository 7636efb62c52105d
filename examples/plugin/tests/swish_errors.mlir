// RUN: nnopt %s --plugin %S/../swish.py --split-input-file --verify-diagnostics

func.func @main(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[5]> {
  // expected-error @below {{the result is f32[4], not f32[5]}}
  %y = example.swish %x : f32[5]
  func.return %y : !nn.tensor<f32[5]>
}

// -----

func.func @main(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // expected-error @below {{example.swish has no parameter 'gamma'}}
  %y = example.swish %x {gamma = 2.0} : f32[4]
  func.return %y : !nn.tensor<f32[4]>
}
