// RUN: nnopt %s --target riscv32f --threads 4 --memory l1=16K,l2=1M -p schedule,apply-schedules --emit loop | filecheck %s --check-prefixes CHECK,FOUR
// RUN: nnopt %s --target riscv32f --memory l1=16K,l2=1M -p schedule,apply-schedules --emit loop | filecheck %s --check-prefixes CHECK,ONE

// One thread moves the tiles, and all of them compute each.

func.func @main(%a: !nn.tensor<f32[64, 64]> {nn.name = "a"}, %b: !nn.tensor<f32[64, 64]> {nn.name = "b"}) -> (!nn.tensor<f32[64, 64]> {nn.name = "y"}) {
  %y = nn.matmul %a, %b : f32[64, 64]
  func.return %y : !nn.tensor<f32[64, 64]>
}

// CHECK:     loop.for {{.*}} ordered] {
// CHECK:     loop.fetch
// FOUR:      loop.for [{{.*}} parallel
// ONE-NOT:   parallel
