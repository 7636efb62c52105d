// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s -O2 --target x86-64-v3 --threads 2 --emit loop | nnopt - | filecheck %s --check-prefix=LOOP
// RUN: nnopt %s -O2 --target x86-64-v3 --threads 2 --emit llvm-ir | filecheck %s --check-prefix=LLVM

func.func @main(%x: !nn.tensor<f32[@rows, 16]>, %nodes: !nn.tensor<ui32[1025, 2]>, %roots: !nn.tensor<ui32[1, 5, 3]>, %leaves: !nn.tensor<f32[300, 12]>) -> !nn.tensor<f32[@rows, 1, 12]> {
  %keys = nn.order_key %x {nan_is_high = true} : ui32[@rows, 16]
  %scores = nn.tree_ensemble %keys, %nodes, %roots, %leaves {depth = 9, combine = max} : f32[@rows, 1, 12]
  func.return %scores : !nn.tensor<f32[@rows, 1, 12]>
}

// CHECK: %keys = nn.order_key %x {nan_is_high = true} : ui32[@rows, 16]
// CHECK: nn.tree_ensemble %keys, %nodes, %roots, %leaves {depth = 9, combine = max}

// A block of rows goes through each group of trees, whose walks run side by side.
// LOOP:      loop.for [block < (@rows + 63) floordiv 64 parallel, group < 5 ordered, member < min(64,
// LOOP:        loop.for [{{.*}}walk < 3 unroll]
// LOOP:          loop.iterate 9 times %[[SLOT:.*]] = %{{.*}} {
// LOOP-NEXT:       loop.check %[[SLOT]] < 1025
// LOOP:            loop.advance %{{.*}} while
// LOOP:        loop.for [{{.*}} < 12 vector 8]

// The bit fields bound every position, so no check is left.
// LLVM:     define {{.*}}tree_ensemble
// LLVM-NOT: icmp uge
// LLVM:     define {{.*}}nnopt_run
