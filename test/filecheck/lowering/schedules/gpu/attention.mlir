// RUN: nnopt %s -p chain --target cuda:sm_90 --emit loop | filecheck %s
// RUN: nnopt %s -p chain,schedule,apply-schedules --target cuda:sm_90 --emit loop | filecheck %s --check-prefix=SCHEDULED

func.func @main(%q: !nn.tensor<f32[4, 128, 32]>, %k: !nn.tensor<f32[4, 32, @keys]>, %v: !nn.tensor<f32[4, @keys, 32]>) -> (!nn.tensor<f32[4, 128, 32]>, !nn.tensor<f32[4, 128, 32]>) {
  %scores = nn.matmul %q, %k : f32[4, 128, @keys]
  %shares = nn.softmax %scores {axis = 2} : f32[4, 128, @keys]
  %mixed = nn.matmul %shares, %v : f32[4, 128, 32]

  %others = nn.matmul %q, %k : f32[4, 128, @keys]
  %normed = nn.layer_norm %others {epsilon = 1.0e-05} : f32[4, 128, @keys]
  %apart = nn.matmul %normed, %v : f32[4, 128, 32]
  func.return %mixed, %apart : !nn.tensor<f32[4, 128, 32]>, !nn.tensor<f32[4, 128, 32]>
}

// CHECK:      loop.kernel @attention(
// CHECK:        loop.for [i0 < 4, queries < 8] {
// CHECK:          loop.for [keys < (@keys + 63) floordiv 64 ordered] {
// CHECK-NEXT:       %weights = loop.alloc : f32[64, 16]
// CHECK:      loop.program
// CHECK-NEXT:   loop.call @attention(%q, %k, %v,

// Only a softmax can be put right afterwards.
// CHECK:        loop.call @matmul(
// CHECK:        loop.call @layer_norm(
// CHECK:        loop.call @matmul_v2(

// The queries are staged once, before the loop over the keys.
// SCHEDULED:      loop.for [i0 < 4 block, queries < 8 block] {
// SCHEDULED:        %mix = loop.alloc in registers
// SCHEDULED:        %b_tile = loop.alloc in shared : f32[32, 20]
// SCHEDULED:        loop.for [keys < (@keys + 63) floordiv 64 ordered] {
// SCHEDULED:          %weights = loop.alloc in shared : f32[64, 20]
// SCHEDULED:          loop.for [row < 16 team] {
// SCHEDULED-NEXT:       loop.reduce fmax [high_t < 8 thread,
