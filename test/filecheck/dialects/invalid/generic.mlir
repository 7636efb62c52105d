// RUN: nnopt %s --split-input-file --verify-diagnostics

func.func @main(%a: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // expected-error @below {{an index reaches outside the shape [4]}}
  %0 = nn.generic (%a) : f32[4] {
  ^bb0(%x: !loop.buffer<f32[4]>):
    %1 = loop.load %x[i0 + 1]
    loop.yield %1
  }
  func.return %0 : !nn.tensor<f32[4]>
}

// -----

func.func @main(%a: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // expected-error @below {{loop.load cannot use the variable i1}}
  %0 = nn.generic (%a) : f32[4] {
  ^bb0(%x: !loop.buffer<f32[4]>):
    %1 = loop.load %x[i1]
    loop.yield %1
  }
  func.return %0 : !nn.tensor<f32[4]>
}

// -----

func.func @main(%a: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // expected-error @below {{one buffer argument for each operand, of the same shape}}
  %0 = nn.generic (%a) : f32[4] {
  ^bb0(%x: !loop.buffer<f32[8]>):
    %1 = loop.load %x[2 * i0]
    loop.yield %1
  }
  func.return %0 : !nn.tensor<f32[4]>
}

// -----

func.func @main(%a: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // expected-error @below {{loop.store cannot be part of a formula}}
  %0 = nn.generic (%a) : f32[4] {
  ^bb0(%x: !loop.buffer<f32[4]>):
    %1 = loop.load %x[i0]
    loop.store %1, %x[0]
    loop.yield %1
  }
  func.return %0 : !nn.tensor<f32[4]>
}
