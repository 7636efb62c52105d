// RUN: xdsl-opt %s --split-input-file -p nnopt-parallel-scatters,nnopt-parallel-scans | filecheck %s

func.func @main(%x: !nn.tensor<f32[2, 2000]>) -> !nn.tensor<f32[2, 2000]> {
  %0 = nn.cumulative %x {combine = add, axis = 1} : f32[2, 2000]
  func.return %0 : !nn.tensor<f32[2, 2000]>
}
// CHECK-LABEL: func.func
// The terms and their quarters are summed side by side.
// CHECK: nn.cumulative {{.*}} axis = 3} : f32[2, 2, 63, 32]
// CHECK: nn.cumulative {{.*}} axis = 2} : f32[2, 2, 63, 1]
// CHECK: nn.select

// -----

func.func @main(%x: !nn.tensor<f32[900]>, %at: !nn.tensor<i64[600]>, %new: !nn.tensor<f32[600]>) -> !nn.tensor<f32[900]> {
  %0 = nn.scatter %x, %at, %new : f32[900]
  func.return %0 : !nn.tensor<f32[900]>
}
// CHECK-LABEL: func.func
// CHECK: nn.check_index
// CHECK: nn.scatter %x, {{.*}}parallel = true{{.*}} : f32[900]

// -----

// Short rows, many rows and few updates stay as they are.
func.func @main(%x: !nn.tensor<f32[20000, 300]>, %y: !nn.tensor<f32[200]>, %at: !nn.tensor<i64[200]>) -> (!nn.tensor<f32[20000, 300]>, !nn.tensor<f32[200]>) {
  %0 = nn.cumulative %x {combine = add, axis = 1} : f32[20000, 300]
  %1 = nn.cumulative %y {combine = add, axis = 0} : f32[200]
  %2 = nn.scatter %1, %at, %y : f32[200]
  func.return %0, %2 : !nn.tensor<f32[20000, 300]>, !nn.tensor<f32[200]>
}
// CHECK-LABEL: func.func
// CHECK-NEXT: nn.cumulative %x
// CHECK-NEXT: nn.cumulative %y
// CHECK-NEXT: nn.scatter %1, %at, %y : f32[200]
