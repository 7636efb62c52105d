// RUN: nnopt %s -p canonicalize | filecheck %s
// RUN: nnopt %s --emit loop | nnopt - -p schedule,apply-schedules --emit loop | filecheck %s --check-prefix=LOOP

// Passes run on each function, and leave calls alone.
// CHECK-LABEL: func.func private @same
// CHECK-NEXT:    func.return %x
func.func private @same(%x: !nn.tensor<f32[8, 8]>) -> !nn.tensor<f32[8, 8]> {
  %0 = nn.transpose %x {order = [1, 0]} : f32[8, 8]
  %1 = nn.transpose %0 {order = [1, 0]} : f32[8, 8]
  func.return %1 : !nn.tensor<f32[8, 8]>
}

// CHECK-LABEL: func.func @first
// CHECK-NEXT:    func.call @same(%x)
func.func @first(%x: !nn.tensor<f32[8, 8]>) -> !nn.tensor<f32[8, 8]> {
  %0 = func.call @same(%x) : (!nn.tensor<f32[8, 8]>) -> !nn.tensor<f32[8, 8]>
  %1 = nn.relu %0 : f32[8, 8]
  func.return %1 : !nn.tensor<f32[8, 8]>
}

// CHECK-LABEL: func.func @second
// CHECK-NEXT:    nn.neg %x
func.func @second(%x: !nn.tensor<f32[64]>) -> !nn.tensor<f32[64]> {
  %0 = nn.reshape %x {shape = [64]} : f32[64]
  %1 = nn.neg %0 : f32[64]
  func.return %1 : !nn.tensor<f32[64]>
}

// Lowering inlines the calls, and gives each public function a module of its own.
// LOOP-NOT:   @same
// LOOP-LABEL: builtin.module @first
// LOOP:         loop.kernel @relu
// LOOP-NEXT:      scheduled
// LOOP:         loop.program @first
// LOOP-LABEL: builtin.module @second
// LOOP:         loop.kernel @neg
// LOOP-NEXT:      scheduled
// LOOP:         loop.program @second
