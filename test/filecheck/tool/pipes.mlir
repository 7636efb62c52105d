// RUN: nnopt %S/../../../examples/digits.onnx | nnopt - -p fold | tee %t | nnopt run - | filecheck %s --check-prefix=RESULT
// RUN: filecheck %s < %t

// The IR reads as it does on a terminal, and the weights follow it.
// CHECK:      builtin.module attributes {nn.format = 2 : i64, nn.weights = dense_resource<safetensors>
// CHECK:        nn.constant "{{.*}}" : f32[
// CHECK:        func.return
// CHECK:      dialect_resources
// CHECK-NEXT:   builtin
// CHECK-NEXT:     safetensors: "0x08000000

// RESULT: float32[1, 10]
