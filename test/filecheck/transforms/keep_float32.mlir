// RUN: xdsl-opt %s --split-input-file -p nnopt-keep-float32 | filecheck %s

func.func @moved(%x: !nn.tensor<f32[2]>, %h: !nn.tensor<f16[2]>) -> (!nn.tensor<f32[4]>, !nn.tensor<f16[2]>) {
  %result = nn.cast %x {to = f16, implicit = true} : f16[2]
  %joined = nn.concat %result, %h {axis = 0} : f16[4]
  %read = nn.cast %joined {to = f32} : f32[4]
  func.return %read, %result : !nn.tensor<f32[4]>, !nn.tensor<f16[2]>
}
// CHECK-LABEL: @moved(
// CHECK-NEXT:    %[[H:.*]] = nn.cast %h {to = f32}
// CHECK-NEXT:    %[[JOINED:.*]] = nn.concat %x, %[[H]] {axis = 0} : f32[4]
// CHECK-NEXT:    %[[ROUNDED:.*]] = nn.cast %x {to = f16} : f16[2]
// CHECK-NEXT:    func.return %[[JOINED]], %[[ROUNDED]]

// -----

func.func @explicit_cast_rounds(%x: !nn.tensor<f32[2]>) -> !nn.tensor<f32[2]> {
  %rounded = nn.cast %x {to = f16} : f16[2]
  %read = nn.cast %rounded {to = f32} : f32[2]
  func.return %read : !nn.tensor<f32[2]>
}
// CHECK-LABEL: @explicit_cast_rounds(
// CHECK-NEXT:    %rounded = nn.cast %x {to = f16}
// CHECK-NEXT:    %read = nn.cast %rounded {to = f32}

// -----

func.func @cache_stays_narrow(%x: !nn.tensor<f32[1]>, %past: !nn.tensor<f16[8]>) -> (!nn.tensor<f32[9]>, !nn.tensor<f16[9]>) {
  %key = nn.cast %x {to = f16, implicit = true} : f16[1]
  %present = nn.concat %past, %key {axis = 0} : f16[9]
  %read = nn.cast %present {to = f32} : f32[9]
  func.return %read, %present : !nn.tensor<f32[9]>, !nn.tensor<f16[9]>
}
// CHECK-LABEL: @cache_stays_narrow(
// CHECK-NEXT:    %key = nn.cast %x {to = f16} : f16[1]
// CHECK-NEXT:    %present = nn.concat %past, %key {axis = 0} : f16[9]
