// RUN: nnopt %s --target x86-64-v3 --emit llvm-ir | filecheck %s
// RUN: nnopt %s --target cortex-m4f --emit llvm-ir | filecheck %s --check-prefix=BOARD

// The address of a row enters the inner loop frozen, and the step along the row does not.

loop.kernel @rows(%x: f32[5, 9], %out: f32[5, 7]) {
  loop.for [i < 5, j < 7] {
    %0 = loop.load %x[i, j + 2]
    loop.store %0, %out[i, j]
  }
}
loop.program @main(%x: f32[5, 9], %y: f32[5, 7]) inputs ["x"] outputs ["y"] {
  loop.call @rows(%x, %y)
}

// CHECK:      [[ROW:%.+]] = freeze ptr
// CHECK:      [[J:%.+]] = phi i64
// CHECK-NEXT: getelementptr float, ptr [[ROW]], i64 [[J]]
// CHECK-NOT:  freeze

// BOARD:     define {{.*}}kernel.rows
// BOARD-NOT: freeze
