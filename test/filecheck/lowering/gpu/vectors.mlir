// RUN: nnopt %s --target cuda:sm_80 -p gpu-to-llvm | nnopt - --target cuda:sm_80 | filecheck %s --check-prefix=LLVM
// RUN: nnopt %s --target cuda:sm_80 --emit llvm-ir | filecheck %s --check-prefix=IR
// RUN: nnopt %s --target opencl --emit opencl | filecheck %s --check-prefix=CL

// Aligned neighbours share one load, under one test for padding. Those one element off do not.

loop.kernel @shifted(%x: f32[8, 64], %y: f32[65], %out: f32[8, 64]) {
  loop.for [row < 8 block, t < 16 thread, lane < 4 vector 4] {
    %above = loop.load %x[row - 1 ?, 4 * t + lane] else 0.0
    %next = loop.load %y[4 * t + lane + 1]
    %sum = loop.compute add %above, %next : f32
    loop.store %sum, %out[row, 4 * t + lane]
  }
}
loop.program @main(%x: f32[8, 64], %y: f32[65], %out: f32[8, 64]) inputs ["x", "y"] outputs ["out"] {
  loop.call @shifted(%x, %y, %out)
}

// LLVM:         nnopt.host = "{{.*}} gpux.launch @shifted_0(%x, %y, %out) blocks [8] threads 16 call 0
// LLVM:         llvm.func @shifted_0(
// LLVM-SAME:    nvvm.reqntid = array<i32: 16>
// LLVM:         llvm.cond_br
// LLVM:         llvm.load %{{.*}} {alignment = 16 : i64} : !llvm.ptr -> vector<4xf32>
// LLVM-COUNT-4: llvm.load %{{.*}} {alignment = 4 : i64} : !llvm.ptr -> f32
// LLVM:         llvm.store %{{.*}} {alignment = 16 : i64} : vector<4xf32>

// IR: target triple = "nvptx64-nvidia-cuda"
// IR: define ptx_kernel void @shifted_0(ptr noalias readonly align 16 %v0, ptr noalias readonly align 16 %v1, ptr noalias align 16 %v2)

// CL:      #pragma OPENCL FP_CONTRACT OFF
// CL:      kernel __attribute__((reqd_work_group_size(16, 1, 1)))
// CL-NEXT: void shifted_0(
// CL-NEXT:     global const float *restrict x /* f32[8, 64] */,
// CL:          global float *restrict out /* f32[8, 64] */) {
// CL-NEXT:   const int block = get_group_id(0);
// CL-NEXT:   const int thread = get_local_id(0);
// CL-NEXT:   const int row = block;
// CL-NEXT:   float lanes1[4];
// CL-NEXT:   vstore4(0 <= row - 1 ? *(global const float4 *)(x + (64 * row + 4 * thread - 64)) : (float4)(0.0f), 0, lanes1);
// CL-NEXT:   float lanes2[4];
// CL-NEXT:   #pragma unroll
// CL-NEXT:   for (int lane = 0; lane < 4; lane++) {
// CL-NEXT:     const float v3 = lanes1[lane];
// CL-NEXT:     const float v4 = y[4 * thread + lane + 1];
// CL-NEXT:     const float v5 = v3 + v4;
// CL-NEXT:     lanes2[lane] = v5;
// CL-NEXT:   }
// CL-NEXT:   *(global float4 *)(out + (64 * row + 4 * thread)) = vload4(0, lanes2);
// CL-NEXT: }
