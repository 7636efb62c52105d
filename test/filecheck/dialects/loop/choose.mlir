// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s --emit llvm | filecheck %s --check-prefix=LLVM

loop.kernel @rolled(%x: f32[2], %out: f32[2]) {
  %a = loop.load %x[0]
  %b = loop.load %x[1]
  %sum = loop.compute add %a, %b : f32
  %difference = loop.compute sub %a, %b : f32
  loop.for [i < 2] {
    %chosen = loop.choose [i] %sum, %difference
    loop.store %chosen, %out[i]
  }
}
loop.kernel @unrolled(%x: f32[2], %out: f32[2]) {
  loop.for [i < 2 unroll] {
    %a = loop.load %x[0]
    %b = loop.load %x[1]
    %sum = loop.compute add %a, %b : f32
    %difference = loop.compute sub %a, %b : f32
    %chosen = loop.choose [i] %sum, %difference
    loop.store %chosen, %out[i]
  }
}
loop.program @main(%x: f32[2], %y: f32[2], %z: f32[2]) inputs ["x"] outputs ["y", "z"] {
  loop.call @rolled(%x, %y)
  loop.call @unrolled(%x, %z)
}

// CHECK: %chosen = loop.choose [i] %sum, %difference

// A choice by an unrolled axis costs nothing.
// LLVM:     llvm.func {{.*}}rolled
// LLVM:       select
// LLVM:     llvm.func {{.*}}unrolled
// LLVM-NOT:   select
// LLVM:       llvm.return
