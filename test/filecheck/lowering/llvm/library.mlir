// RUN: xdsl-opt %s -p 'nnopt-loop-to-library{pointer_bits=32 alignment=8}' | xdsl-opt | filecheck %s

loop.kernel @add(%x: f32[5], %y: f32[5], %out: f32[5]) {
  loop.for [i < 5] {
    %a = loop.load %x[i]
    %b = loop.load %y[i]
    %sum = loop.compute add %a, %b : f32
    loop.store %sum, %out[i]
  }
}
loop.kernel @far(%out: i64[5]) {
  loop.for [i < 5] {
    %position = loop.index [4294967296 * i]
    loop.store %position, %out[i]
  }
}
loop.program @main(%x: f32[5], %y: f32[5], %z: i64[5]) inputs ["x"] outputs ["y", "z"] {
  %w = loop.constant [1.0, 2.0, 3.0, 4.0, 5.0] : f32[5]
  %a = loop.alloc : f32[5]
  loop.call @add(%x, %w, %a)
  loop.call @add(%a, %w, %y)
  loop.call @far(%z)
}

// The arena holds 17 words of context, a table of 5, one buffer of 24 bytes, and 7 bytes of slack.
// CHECK: nnopt.library = {{.*}}arena_bytes{{[": =]+}}207{{.*}}weight_bytes{{[": =]+}}24

// A kernel counts in 32 bits,
// CHECK-LABEL: llvm.func internal @kernel.add
// CHECK:         llvm.icmp "slt" {{.*}} : i32

// but not one whose indices need more.
// CHECK-LABEL: llvm.func internal @kernel.far
// CHECK:         llvm.icmp "slt" {{.*}} : i64

// CHECK-NOT:   @nnopt_sizes
// CHECK-LABEL: llvm.func @nnopt_run
// CHECK:         llvm.call @layer.begin
// CHECK:         llvm.call @kernel.add
// CHECK:         llvm.call @layer.end

// CHECK-LABEL: llvm.func @library.run_observed
// CHECK:         llvm.ptrmask.p0.i32
// CHECK-NOT:     @library.next_run
// CHECK:         llvm.call @library.weights()
// CHECK:         llvm.call @nnopt_run

// CHECK-LABEL: llvm.func @library.run(
// CHECK:         llvm.call @library.run_observed
