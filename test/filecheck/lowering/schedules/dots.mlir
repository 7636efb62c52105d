// RUN: nnopt %s -O2 --threads 1 --target x86-64-v4-vnni --emit loop | filecheck %s
// RUN: nnopt %s -O2 --threads 1 --target x86-64-v4-vnni --emit llvm | filecheck %s --check-prefix=LLVM
// RUN: nnopt %s -O2 --threads 1 --target x86-64-v4-vnni --emit llvm | nnopt - --target x86-64-v4-vnni --emit llvm-ir | filecheck %s --check-prefix=VNNI
// RUN: nnopt %s -O2 --threads 1 --target x86-64-v4-vnni --emit llvm | nnopt - --target aarch64 --emit llvm-ir | filecheck %s --check-prefix=ELSEWHERE

func.func @main(%x: !nn.tensor<ui8[2, 4]>) -> (!nn.tensor<i32[2, 4]>, !nn.tensor<i32[2, 3]>) {
  %w = nn.constant [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, -65] : i8[4, 4]
  %small = nn.constant [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 64, -64] : i8[4, 3]
  %y = nn.matmul %x, %w {widening = true} : i32[2, 4]
  %z = nn.matmul %x, %small {widening = true} : i32[2, 3]
  func.return %y, %z : !nn.tensor<i32[2, 4]>, !nn.tensor<i32[2, 3]>
}

// The four neighbours along the sum lie side by side in each lane of the packed weights.
// CHECK-LABEL: loop.kernel @matmul(
// CHECK: split(k, 4, words, word)
// CHECK-SAME: pack(1, panel, words, lane, word), dot(word)
// CHECK: loop.reduce add [words < 1, word < 4 dot] : i32

// Only weights of at most 64 get the promise that pairs of products fit in 16 bits.
// CHECK-LABEL: loop.kernel @matmul_v2(
// CHECK: loop.reduce add [words < 1, word < 4 dot16] : i32

// LLVM: llvm.call @nnopt.dot.ui8.i8.v4i32.v16i8({{.*}}) : (vector<4xi32>, vector<16xi8>, vector<16xi8>) -> vector<4xi32>
// LLVM: llvm.call @nnopt.dot.ui8.i8.short_pairs.

// VNNI: call <4 x i32> @llvm.x86.avx512.vpdpbusd.128

// ELSEWHERE-NOT: llvm.x86
// ELSEWHERE: mul <16 x i32>
// ELSEWHERE-NOT: llvm.x86
