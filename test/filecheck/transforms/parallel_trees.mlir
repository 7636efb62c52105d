// RUN: xdsl-opt %s --split-input-file -p nnopt-parallel-trees | filecheck %s

func.func @main(%keys: !nn.tensor<ui32[3, 4]>, %nodes: !nn.tensor<ui32[129, 2]>, %roots: !nn.tensor<ui32[1, 4, 8]>, %leaves: !nn.tensor<f32[64, 2]>) -> !nn.tensor<f32[3, 1, 2]> {
  %0 = nn.tree_ensemble %keys, %nodes, %roots, %leaves {depth = 2} : f32[3, 1, 2]
  func.return %0 : !nn.tensor<f32[3, 1, 2]>
}
// CHECK-LABEL: func.func
// CHECK: nn.tree_ensemble {{.*}} : f32[3, 32, 2]
// CHECK: nn.cumulative {{.*}} : f32[3, 1, 32, 2]

// -----

// Many rows keep the threads busy as it is.
func.func @main(%keys: !nn.tensor<ui32[3000, 4]>, %nodes: !nn.tensor<ui32[129, 2]>, %roots: !nn.tensor<ui32[1, 4, 8]>, %leaves: !nn.tensor<f32[64, 2]>) -> !nn.tensor<f32[3000, 1, 2]> {
  %0 = nn.tree_ensemble %keys, %nodes, %roots, %leaves {depth = 2} : f32[3000, 1, 2]
  func.return %0 : !nn.tensor<f32[3000, 1, 2]>
}
// CHECK-LABEL: func.func
// CHECK-NEXT: nn.tree_ensemble %keys, %nodes, %roots
