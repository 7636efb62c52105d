// RUN: nnopt %s -O2 --target cortex-m4 --emit loop | filecheck %s
// RUN: nnopt %s -O2 --target cortex-m4 --emit asm | filecheck %s --check-prefix=ARM
// RUN: nnopt %s -O2 --target cortex-m0plus --emit loop | filecheck %s --check-prefix=ALIGNED

func.func @main(%x: !nn.tensor<i8[9, 32]>, %y: !nn.tensor<i8[9, 32]>) -> (!nn.tensor<i8[8, 32]>, !nn.tensor<i8[9, 16]>) {
  %rows = nn.slice %x {starts = [1, 0], sizes = [8, 32], steps = [1, 1]} : i8[8, 32]
  %even = nn.slice %y {starts = [0, 0], sizes = [9, 16], steps = [1, 2]} : i8[9, 16]
  func.return %rows, %even : !nn.tensor<i8[8, 32]>, !nn.tensor<i8[9, 16]>
}

// CHECK-LABEL: loop.kernel @slice(
// CHECK:       vectorize(lane, 4)

// These bytes do not lie side by side.
// CHECK-LABEL: loop.kernel @slice_v2(
// CHECK-NOT:   vectorize(lane, 4)

// ARM-LABEL: kernel.slice:
// ARM-NOT:   ldrb
// ARM:       .Lfunc_end

// This core faults on a word that is not aligned.
// ALIGNED-NOT: vectorize(lane, 4)
