// RUN: nnopt %s -p fuse,schedule,apply-schedules --target cuda:sm_90 --emit loop | filecheck %s

func.func @main(%few: !nn.tensor<f32[4, 512]>, %any: !nn.tensor<f32[@n, 512]>, %w: !nn.tensor<f32[512, 2048]>, %bias: !nn.tensor<f32[4, 2048]>) -> (!nn.tensor<f32[4, 2048]>, !nn.tensor<f32[@n, 2048]>) {
  %product = nn.matmul %few, %w : f32[4, 2048]
  %fixed = nn.add %product, %bias : f32[4, 2048]
  %dynamic = nn.matmul %any, %w : f32[@n, 2048]
  func.return %fixed, %dynamic : !nn.tensor<f32[4, 2048]>, !nn.tensor<f32[@n, 2048]>
}

// Groups of threads share the sum of a small tile. The addend is loaded before the sum begins.
// CHECK-LABEL: loop.kernel @matmul_add(
// CHECK-NOT:  _case_
// CHECK:      loop.for [row_finish_t_early0 < {{[0-9]+}} thread
// CHECK-NEXT:   loop.load %x_2[
// CHECK:      loop.for [step < {{[0-9]+}} ordered] {
// CHECK:      %[[HANDED:.*]] = loop.alloc in shared : f32[[[GROUPS:[0-9]+]], 4,
// CHECK:      loop.reduce add [term_peer < [[GROUPS]] unroll] : f32 {
// CHECK-NEXT:   loop.load %[[HANDED]][term_peer,

// Dynamic rows get versions, whose grids are empty outside their ranges. The last has no groups.
// CHECK-LABEL: loop.kernel @matmul(
// CHECK:      loop.for [{{.*}}m_case_v0 < max(0, min(1, {{.*}}@n{{.*}})) block,
// CHECK:        term_v0_peer
// CHECK:      loop.for [m_case_v{{[1-3]}} < max(0, min(1, @n - {{[0-9]+}})) block,
// CHECK-NOT:    _peer
// CHECK:      loop.program
