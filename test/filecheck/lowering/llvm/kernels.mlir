// RUN: nnopt %s --target x86-64-v3 --threads 1 --emit llvm-ir | filecheck %s
// RUN: nnopt %s --target x86-64-v3 --threads 1 --emit llvm | nnopt - --target x86-64-v3 --emit llvm-ir | filecheck %s

// The second run shows that the llvm stage parses back.

// Two rows by one vector: one vector load and two accumulators.
loop.kernel @tile(%a: f32[@n, 8], %b: f32[@n, 8], %out: f32[2, 8]) {
  loop.for [row < 2 unroll, lane < 8 vector 8] {
    %sum = loop.reduce add [k < @n] : f32 {
      %left = loop.load %a[k, row]
      %right = loop.load %b[k, lane]
      %product = loop.compute mul %left, %right : f32
      loop.yield %product
    }
    loop.store %sum, %out[row, lane]
  }
}
// CHECK-LABEL:   define {{.*}}@kernel.tile(
// CHECK:           load <8 x float>
// CHECK-NOT:       load <8 x float>
// CHECK-COUNT-2:   call <8 x float> @llvm.fmuladd.v8f32
// CHECK-NOT:       @llvm.fmuladd
// CHECK-COUNT-2:   store <8 x float>

// Lanes past the end of a short tile are not stored.
loop.kernel @tail(%x: f32[@n, 8], %out: f32[2, 8]) {
  loop.for [lane < min(@n, 8) vector 8] {
    %value = loop.load %x[0, lane]
    loop.store %value, %out[0, lane]
  }
}
// CHECK-LABEL: define {{.*}}@kernel.tail(
// CHECK:         @llvm.masked.store.v8f32

// A parallel loop becomes a task for the pool. The kernel's name does not clash with libm's.
loop.kernel @sinf(%x: f32[@n, 8], %out: f32[@n, 8]) {
  loop.for [i < @n parallel, j < 8] {
    loop.prefetch %x at [8 * i + 64]
    %value = loop.load %x[i, j]
    %sine = loop.compute sin %value : f32
    loop.store %sine, %out[i, j]
  }
}
// CHECK-LABEL: define {{.*}}@kernel.sinf.task0(
// CHECK:         @llvm.prefetch
// CHECK:         call float @sinf(
// CHECK-LABEL: define {{.*}}@kernel.sinf(
// CHECK:         call void @{{.*}}parallel_for({{.*}}@kernel.sinf.task0

loop.program @main(%x: f32[@n, 8], %out: f32[2, 8]) inputs ["x"] outputs ["out"] {
  %sines = loop.alloc : f32[@n, 8]
  loop.call @sinf(%x, %sines)
  loop.call @tile(%x, %sines, %out)
  loop.call @tail(%x, %out)
}
// CHECK: call void @kernel.sinf(
// CHECK: call void @kernel.tile(
// CHECK: call void @kernel.tail(
