// RUN: nnopt %s -p schedule,apply-schedules --target cuda:sm_90 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[1000, 512]>, %odd: !nn.tensor<f32[7, 5]>, %open: !nn.tensor<f32[1000, @n]>) -> (!nn.tensor<f32[1000, 512]>, !nn.tensor<f32[7, 5]>, !nn.tensor<f32[512, 1000]>, !nn.tensor<f32[1000, 512]>, !nn.tensor<f32[1000, @n]>, !nn.tensor<f32[1, 1]>) {
  %vectors = nn.relu %x : f32[1000, 512]
  %scalars = nn.relu %odd : f32[7, 5]
  %turned = nn.transpose %x {order = [1, 0]} : f32[512, 1000]
  %kept = nn.softmax %x {axis = 1} : f32[1000, 512]
  %again = nn.softmax %open {axis = 1} : f32[1000, @n]
  %top = nn.reduce %x {kind = max, axes = [0, 1]} : f32[1, 1]
  func.return %vectors, %scalars, %turned, %kept, %again, %top : !nn.tensor<f32[1000, 512]>, !nn.tensor<f32[7, 5]>, !nn.tensor<f32[512, 1000]>, !nn.tensor<f32[1000, 512]>, !nn.tensor<f32[1000, @n]>, !nn.tensor<f32[1, 1]>
}

// CHECK-LABEL: @relu(
// CHECK:       loop.for [group < 1000 block, t < 128 thread, lane < 4 vector 4] {

// CHECK-LABEL: @relu_v2(
// CHECK:       loop.for [group < 1 block, t < 35 thread] {

// CHECK-LABEL: @transpose(
// CHECK:       loop.alloc in shared : f32[32, 33]

// A warp takes each row, and keeps the powers in its registers.
// CHECK-LABEL: @softmax(
// CHECK:       loop.for [group < 250 block, row < 4 team] {
// CHECK-NEXT:    loop.reduce fmax [k_t < 32 thread, k_pass < 4 inline, k_lane < 4 vector 4]
// CHECK:         loop.alloc in registers : f32[32, 4, 4]

// A row of unknown length fits in no registers.
// CHECK-LABEL: @softmax_v2(
// CHECK-NEXT:    recompute(j)
// CHECK-NOT:   loop.alloc

// CHECK-LABEL: @reduce_max(
// CHECK:       loop.for [rows < {{[0-9]+}} block] {
// CHECK:       loop.reduce max [slice_sum_t < {{[0-9]+}} thread,
