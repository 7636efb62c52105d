// RUN: nnopt %s --split-input-file --verify-diagnostics
// Each rule of the gpu stage refuses the op that breaks it.

gpu.module @kernels {
  gpu.func @k_0(%x: !loop.buffer<f32[32]>) kernel {
    %0 = gpu.block_id x
    %1 = gpu.thread_id x
    // expected-error@+1 {{those of a block and of a fixed number of threads}}
    gpux.ids [block < 4] = %0, %1 bits 32 {
      gpu.barrier
    }
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @k_0(%x: !loop.buffer<f32[32]>) kernel {
    %0 = gpu.block_id x
    %1 = gpu.thread_id x
    // expected-error@+1 {{a fixed number of threads}}
    gpux.ids [block < 4, thread < @n] = %0, %1 symbols [@n] bits 64 {
      gpu.barrier
    }
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @k_0(%x: !loop.buffer<f32[32]>) kernel {
    %0 = gpu.block_id x
    %1 = gpu.thread_id x
    // expected-error@+1 {{indices have 32 or 64 bits}}
    gpux.ids [block < 4, thread < 32] = %0, %1 bits 16 {
      gpu.barrier
    }
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @k_0(%x: !loop.buffer<f32[32]>) kernel {
    %0 = gpu.block_id x
    %1 = gpu.thread_id x
    gpux.ids [block < 4, thread < 32] = %0, %1 bits 32 {
      // expected-error@+1 {{'loop.load' op nothing gives row a value}}
      %a = loop.load %x[row]
    }
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @k_0(%x: !loop.buffer<f32[32]>) kernel {
    %0 = gpu.block_id x
    %1 = gpu.thread_id x
    gpux.ids [block < 4, thread < 32] = %0, %1 bits 32 {
      // expected-error@+1 {{nothing gives n a value}}
      %a = loop.load %x[@n]
    }
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @k_0(%x: !loop.buffer<f32[32]>) kernel {
    %0 = gpu.block_id x
    %1 = gpu.thread_id x
    gpux.ids [block < 4, thread < 32] = %0, %1 bits 32 {
      // expected-error@+1 {{each name needs one value}}
      gpux.let [row < 3, column < 5] = [thread] {
        gpu.barrier
      }
    }
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @k_0(%x: !loop.buffer<f32[32]>) kernel {
    %0 = gpu.block_id x
    %1 = gpu.thread_id x
    gpux.ids [block < 4, thread < 32] = %0, %1 bits 32 {
      %a = loop.load %x[thread]
      // expected-error@+1 {{a shuffle stays within a warp of 32 threads}}
      %b = gpux.shuffle %a xor 32
    }
    gpu.return
  }
}

// -----

loop.program @main(%x: f32[8]) inputs [] outputs ["x"] {
  // expected-error@+1 {{there is no kernel called @absent}}
  gpux.launch @absent(%x) blocks [1] threads 32 call 0
}
