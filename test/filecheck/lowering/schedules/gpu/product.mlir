// RUN: nnopt %s -p schedule,apply-schedules --target cuda:sm_90 --emit loop | filecheck %s

func.func @main(%a: !nn.tensor<f32[4096, 4096]>, %b: !nn.tensor<f32[4096, 4096]>, %few: !nn.tensor<f32[49, 4096]>, %thin: !nn.tensor<f32[4096, 64]>, %row: !nn.tensor<f32[1, 4096]>) -> (!nn.tensor<f32[4096, 4096]>, !nn.tensor<f32[49, 64]>, !nn.tensor<f32[1, 64]>) {
  %large = nn.matmul %a, %b : f32[4096, 4096]
  %small = nn.matmul %few, %thin : f32[49, 64]
  %vector = nn.matmul %row, %thin : f32[1, 64]
  func.return %large, %small, %vector : !nn.tensor<f32[4096, 4096]>, !nn.tensor<f32[49, 64]>, !nn.tensor<f32[1, 64]>
}

// Each step fetches the next slabs, multiplies the present ones, and fills the other buffer.
// CHECK-LABEL: @matmul(
// CHECK:      loop.for [band < 32 block, panel < 16 block] {
// CHECK-NEXT:   %[[SUMS:.*]] = loop.alloc in registers : f32[256, 4, 2, 4, 4]
// CHECK:        %a_tile = loop.alloc in shared : f32[2, 16, 132]
// CHECK-NEXT:   %b_tile = loop.alloc in shared : f32[2, 16, 256]
// CHECK:        loop.for [step < 256 ordered] {
// CHECK-NEXT:     loop.for [row_t_next < 256 thread, step_fetch_next < min(1, 255 - step)] {
// CHECK-NEXT:       vector 4] {
// CHECK-NEXT:         loop.load %x[{{.*}} + 16]
// CHECK-NEXT:         loop.store %{{.*}}, %next[row_t_next,
// CHECK:          loop.for [row_t < 256 thread] {
// CHECK:            loop.load %[[SUMS]][row_t, row_i, column_j, row_line, column_lane]
// CHECK-NEXT:       loop.reduce add [term < 16 unroll] : f32 {
// CHECK-NEXT:         loop.load %a_tile[step mod 2, term,
// CHECK-NEXT:         loop.load %b_tile[step mod 2, term,
// CHECK:            loop.for [step_commit < min(1, 255 - step)] {
// CHECK:              loop.store %{{.*}}, %a_tile[(step + 1) mod 2,

// Few tiles would leave the device idle, so the sum is sliced. Only real rows are stored.
// CHECK-LABEL: @matmul_v2(
// CHECK:      %[[PARTS:.*]] = loop.alloc : f32[[[SLICES:[0-9]+]], 49, 64]
// CHECK-NEXT: loop.for [slice < [[SLICES]] block,
// CHECK:        loop.for [m_in < min(1,
// CHECK-NEXT:     loop.store %{{.*}}, %[[PARTS]][slice,
// CHECK:      loop.for [group < {{[0-9]+}} block,
// CHECK:        loop.load %[[PARTS]][

// With one row, nothing would be used twice.
// CHECK-LABEL: @matmul_v3(
// CHECK-NOT:  in shared
// CHECK:      loop.program
