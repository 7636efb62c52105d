// RUN: nnopt %s --target riscv32f --threads 4 --memory l1=16K,l2=1M -p schedule,apply-schedules --emit loop | filecheck %s --check-prefixes CHECK,FOUR
// RUN: nnopt %s --target riscv32f --memory l1=16K,l2=1M -p schedule,apply-schedules --emit loop | filecheck %s --check-prefixes CHECK,ONE

// One thread moves the tiles, and all of them compute each. Arithmetic on literals may come first.

loop.kernel @scaled(%x: f32[256, 64], %out: f32[256, 64]) {
  %three = loop.literal 3 : i32
  %factor = loop.compute cast %three : f32
  loop.for [i < 256, j < 64] {
    %a = loop.load %x[i, j]
    %b = loop.reduce add [k < 64] : f32 {
      %other = loop.load %x[i, k]
      %term = loop.compute mul %a, %other : f32
      %scaled = loop.compute mul %term, %factor : f32
      loop.yield %scaled
    }
    loop.store %b, %out[i, j]
  }
}
loop.program @main(%x: f32[256, 64], %y: f32[256, 64]) inputs ["x"] outputs ["y"] {
  loop.call @scaled(%x, %y)
}

// CHECK-NOT: once
// CHECK:     loop.for {{.*}} ordered] {
// CHECK:     loop.fetch
// FOUR:      loop.for [{{.*}} parallel
// ONE-NOT:   parallel
