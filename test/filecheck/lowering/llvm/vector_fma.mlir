// RUN: nnopt %s -O2 --target x86-64-v3 --threads 1 --emit asm | filecheck %s --check-prefix=AVX2
// RUN: nnopt %s -O2 --target x86-64-v4 --threads 1 --emit asm | filecheck %s --check-prefix=AVX512
// RUN: nnopt %s -O2 --target aarch64 --threads 1 --emit asm | filecheck %s --check-prefix=NEON

// A product runs on whole vector registers with fused multiply-adds, on every target.

func.func @main(%a: !nn.tensor<f32[48, 64]>, %b: !nn.tensor<f32[64, 128]>) -> !nn.tensor<f32[48, 128]> {
  %product = nn.matmul %a, %b : f32[48, 128]
  func.return %product : !nn.tensor<f32[48, 128]>
}

// AVX2-NOT:       zmm
// AVX2-COUNT-8:   vfmadd{{[0-9]+}}ps {{.*}}ymm
// AVX2-NOT:       zmm
// AVX512-COUNT-8: vfmadd{{[0-9]+}}ps {{.*}}zmm
// NEON-COUNT-8:   fmla v{{[0-9]+}}.4s
