// RUN: nnopt %s -O2 --threads 1 --target x86-64-v4-vnni --emit asm | filecheck %s --check-prefix ASM

func.func @main(%x: !nn.tensor<f32[7, 64]>, %corrections: !nn.tensor<i32[48]>, %steps: !nn.tensor<f32[48]>) -> !nn.tensor<f32[7, 48]> {
  %one = nn.constant [1] : i16[]
  %w = nn.broadcast %one {shape = [1, 8, 3, 48, 2]} : i16[1, 8, 3, 48, 2]
  %partners = nn.broadcast %one {shape = [1, 8, 48, 2]} : i16[1, 8, 48, 2]
  %rows = nn.scale_rows %x {crossed = true} : i16[7, 68]
  %y = nn.crossed_matmul %rows, %w, %partners, %corrections, %steps : f32[7, 48]
  func.return %y : !nn.tensor<f32[7, 48]>
}

// ASM: vpaddw
// ASM: vpdpwssd
