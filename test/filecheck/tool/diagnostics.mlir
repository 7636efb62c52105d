// RUN: nnopt %s --plugin %S/checks.py -p canonicalize,review,refuse -split-input-file -verify-diagnostics | filecheck %s
// RUN: not nnopt %s --plugin %S/checks.py -p canonicalize,review,refuse --split-input-file 2>&1 | filecheck %s --check-prefix=SHOWN

// -----

func.func @zero(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // SHOWN-DAG: error: {{.*}}diagnostics.mlir:9:8: 'example.scale' op the factor cannot be zero (from node 'block1/scale')
  // expected-error@below {{'example.scale' op the factor cannot be zero}}
  %y = example.scale %x {factor = 0.0} : f32[4] loc("block1/scale")
  func.return %y : !nn.tensor<f32[4]>
}

// The verifier reports the first error of each function.
func.func @shapes(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[5]> {
  %y = nn.neg %x : f32[5] // expected-error-re {{the result is f32[{{[0-4]}}], not {{.*}}5]}}
  func.return %y : !nn.tensor<f32[5]>
}

// -----

// A warning or a remark leaves the output as it is.
// CHECK: func.func @reviewed
// CHECK:   nn.exp
func.func @reviewed(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %y = nn.relu %x : f32[4]
  // expected-remark@above {{has 4 elements}}
  // expected-note@above {{makes its operand}}
  %z = nn.exp %y : f32[4]
  // expected-warning@-1 {{may overflow}}
  // SHOWN-DAG: remark: {{.*}}diagnostics.mlir:25:8: 'nn.relu' op has 4 elements
  // SHOWN-DAG: warning: {{.*}}diagnostics.mlir:28:8: 'nn.exp' op may overflow
  // SHOWN-DAG: note: {{.*}}diagnostics.mlir:25:8: 'nn.relu' op makes its operand
  func.return %z : !nn.tensor<f32[4]>
}

// -----

// A pass goes on after an error, and fails at its end.
// CHECK-NOT: @logarithms
func.func @logarithms(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // expected-error@+2 {{is not allowed}}
  // expected-error@+2 {{is not allowed}}
  %y = nn.log %x : f32[4]
  %z = nn.log %y : f32[4]
  func.return %z : !nn.tensor<f32[4]>
}

// -----

// An exception in a rewrite is put down to the op that it was given.
func.func @raises(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  // expected-error@+1 {{the pass 'refuse' failed: ValueError: no tanh here}}
  %y = nn.tanh %x : f32[4]
  func.return %y : !nn.tensor<f32[4]>
}

// -----

// An op that a rewrite has built takes the place of the one that it replaced.
func.func @rewritten(%x: !nn.tensor<f32[2, 3, 4]>) -> !nn.tensor<f32[3, 4, 2]> {
  %y = nn.transpose %x {order = [1, 0, 2]} : f32[3, 2, 4]
  // expected-remark@+1 {{has the order (1, 2, 0)}}
  %z = nn.transpose %y {order = [0, 2, 1]} : f32[3, 4, 2]
  func.return %z : !nn.tensor<f32[3, 4, 2]>
}
