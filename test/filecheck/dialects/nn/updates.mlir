// RUN: nnopt %s | nnopt - | filecheck %s

// Ops that build their result step by step, and the check of an index on its own.

func.func @main(%x: !nn.tensor<f32[@m, 3]>, %i: !nn.tensor<i32[@n]>, %u: !nn.tensor<f32[@n, 3]>) -> !nn.tensor<f32[@m, 3]> {
  %replaced = nn.scatter %x, %i, %u : f32[@m, 3]
  %added = nn.scatter %x, %i, %u {combine = add} : f32[@m, 3]
  %peaks = nn.cumulative %x {combine = max, axis = 1} : f32[@m, 3]
  %checked = nn.check_index %i {extent = @m} : i64[@n]
  func.return %added : !nn.tensor<f32[@m, 3]>
}

// CHECK:      func.func @main(%x: !nn.tensor<f32[@m, 3]>, %i: !nn.tensor<i32[@n]>, %u: !nn.tensor<f32[@n, 3]>) -> !nn.tensor<f32[@m, 3]> {
// CHECK-NEXT:   %replaced = nn.scatter %x, %i, %u : f32[@m, 3]
// CHECK-NEXT:   %added = nn.scatter %x, %i, %u {combine = add} : f32[@m, 3]
// CHECK-NEXT:   %peaks = nn.cumulative %x {combine = max, axis = 1} : f32[@m, 3]
// CHECK-NEXT:   %checked = nn.check_index %i {extent = @m} : i64[@n]
// CHECK-NEXT:   func.return %added : !nn.tensor<f32[@m, 3]>
// CHECK-NEXT: }
