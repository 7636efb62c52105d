// RUN: xdsl-opt %s --split-input-file -p nnopt-nn-to-loop | filecheck %s

// Layers that differ only in their weights share a kernel. Each call keeps its own sources.
func.func @main(%x: !nn.tensor<f32[@n, 2]>) -> !nn.tensor<f32[@n, 2]> {
  %w = nn.constant [1.0, 2.0, 3.0, 4.0] : f32[2, 2]
  %v = nn.constant [5.0, 6.0, 7.0, 8.0] : f32[2, 2]
  %a = nn.matmul %x, %w : f32[@n, 2] loc("first")
  %b = nn.matmul %a, %v : f32[@n, 2] loc("second")
  func.return %b : !nn.tensor<f32[@n, 2]>
}
// CHECK:      loop.kernel @matmul(%x: f32[@n, 2], %w: f32[2, 2], %out: f32[@n, 2]) {
// CHECK-NEXT:   loop.for [m < @n, n < 2] {
// CHECK-NEXT:     %0 = loop.reduce add [k < 2] : f32 {
// CHECK-NEXT:       %1 = loop.load %x[m, k]
// CHECK-NEXT:       %2 = loop.load %w[k, n]
// CHECK-NEXT:       %3 = loop.compute mul %1, %2 : f32
// CHECK-NEXT:       loop.yield %3
// CHECK-NEXT:     }
// CHECK-NEXT:     loop.store %0, %out[m, n]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%x: f32[@n, 2], %0: f32[@n, 2]) inputs ["input0"] outputs ["output0"] {
// CHECK-NEXT:   %1 = loop.alloc : f32[@n, 2]
// CHECK-NEXT:   %2 = loop.constant [1.0, 2.0, 3.0, 4.0] : f32[2, 2]
// CHECK-NEXT:   loop.call @matmul(%x, %2, %1)
// CHECK-NEXT:       for [{op = "matmul", sources = ["first"], value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT:   %3 = loop.constant [5.0, 6.0, 7.0, 8.0] : f32[2, 2]
// CHECK-NEXT:   loop.call @matmul(%1, %3, %0)
// CHECK-NEXT:       for [{op = "matmul", sources = ["second"], value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT: }

// -----

// A constant of one element is compiled in, so two of them make two kernels.
func.func @main(%x: !nn.tensor<f32[4]>) -> !nn.tensor<f32[4]> {
  %zero = nn.constant [0.0] : f32[]
  %negative_zero = nn.constant [-0.0] : f32[]
  %a = nn.mul %x, %zero : f32[4]
  %b = nn.mul %a, %negative_zero : f32[4]
  func.return %b : !nn.tensor<f32[4]>
}
// CHECK:      loop.kernel @mul(%x: f32[4], %out: f32[4]) {
// CHECK-NEXT:   %0 = loop.literal 0.0 : f32
// CHECK-NEXT:   loop.for [i0 < 4] {
// CHECK-NEXT:     %1 = loop.load %x[i0]
// CHECK-NEXT:     %2 = loop.compute mul %1, %0 : f32
// CHECK-NEXT:     loop.store %2, %out[i0]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.kernel @mul_v2(%x: f32[4], %out: f32[4]) {
// CHECK-NEXT:   %0 = loop.literal -0.0 : f32
// CHECK-NEXT:   loop.for [i0 < 4] {
// CHECK-NEXT:     %1 = loop.load %x[i0]
// CHECK-NEXT:     %2 = loop.compute mul %1, %0 : f32
// CHECK-NEXT:     loop.store %2, %out[i0]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%x: f32[4], %0: f32[4]) inputs ["input0"] outputs ["output0"] {
// CHECK-NEXT:   %1 = loop.alloc : f32[4]
// CHECK-NEXT:   loop.call @mul(%x, %1)
// CHECK-NEXT:       for [{op = "mul", sources = [], value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT:   loop.call @mul_v2(%1, %0)
// CHECK-NEXT:       for [{op = "mul", sources = [], value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT: }

// -----

// A reshape is a view, and the kernel before a final one writes straight into the output.
func.func @main(%x: !nn.tensor<f32[2, 3]>) -> !nn.tensor<f32[3, 2]> {
  %flat = nn.reshape %x {shape = [6]} : f32[6] loc("flatten")
  %a = nn.neg %flat : f32[6]
  %b = nn.reshape %a {shape = [3, 2]} : f32[3, 2]
  func.return %b : !nn.tensor<f32[3, 2]>
}
// CHECK:      loop.kernel @neg(%x: f32[6], %out: f32[6]) {
// CHECK-NEXT:   loop.for [i0 < 6] {
// CHECK-NEXT:     %0 = loop.load %x[i0]
// CHECK-NEXT:     %1 = loop.compute neg %0 : f32
// CHECK-NEXT:     loop.store %1, %out[i0]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%x: f32[2, 3], %0: f32[3, 2]) inputs ["input0"] outputs ["output0"] {
// CHECK-NEXT:   %1 = loop.view %x : f32[6] loc("flatten")
// CHECK-NEXT:   %2 = loop.view %0 : f32[6]
// CHECK-NEXT:   loop.call @neg(%1, %2)
// CHECK-NEXT:       for [{op = "neg", sources = [], value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT:   %3 = loop.view %2 : f32[3, 2]
// CHECK-NEXT: }

// -----

// An output that is an input, a constant or another output gets a copy of its own.
func.func @main(%x: !nn.tensor<f32[2]>) -> (!nn.tensor<f32[2]>, !nn.tensor<f32[2]>, !nn.tensor<f32[2]>, !nn.tensor<f32[2]>) {
  %c = nn.constant [1.0, 2.0] : f32[2]
  %a = nn.neg %x : f32[2]
  func.return %x, %c, %a, %a : !nn.tensor<f32[2]>, !nn.tensor<f32[2]>, !nn.tensor<f32[2]>, !nn.tensor<f32[2]>
}
// CHECK:      loop.kernel @neg(%x: f32[2], %out: f32[2]) {
// CHECK-NEXT:   loop.for [i0 < 2] {
// CHECK-NEXT:     %0 = loop.load %x[i0]
// CHECK-NEXT:     %1 = loop.compute neg %0 : f32
// CHECK-NEXT:     loop.store %1, %out[i0]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%x: f32[2], %0: f32[2], %1: f32[2], %2: f32[2], %3: f32[2]) inputs ["input0"] outputs ["output0", "output1", "output2", "output3"] {
// CHECK-NEXT:   loop.call @neg(%x, %3)
// CHECK-NEXT:       for [{op = "neg", sources = [], value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT:   %4 = loop.constant [1.0, 2.0] : f32[2]
// CHECK-NEXT:   loop.copy %x, %0
// CHECK-NEXT:   loop.copy %4, %1
// CHECK-NEXT:   loop.copy %3, %2
// CHECK-NEXT: }

// -----

// An empty result needs no kernel.
func.func @main(%x: !nn.tensor<f32[0, 3]>) -> !nn.tensor<f32[0, 3]> {
  %a = nn.neg %x : f32[0, 3]
  func.return %a : !nn.tensor<f32[0, 3]>
}
// CHECK:      loop.program @main(%x: f32[0, 3], %0: f32[0, 3]) inputs ["input0"] outputs ["output0"] {
// CHECK-NEXT: }

// -----

// What an op requires of the symbols is checked before the program starts.
func.func @main(%x: !nn.tensor<f32[@n, 2]>, %y: !nn.tensor<f32[@m, 3]>) -> !nn.tensor<f32[@n, 5]> {
  %a = nn.concat %x, %y {axis = 1} : f32[@n, 5] loc("join")
  func.return %a : !nn.tensor<f32[@n, 5]>
}
// CHECK:      loop.kernel @concat(%x: f32[@n, 2], %x_1: f32[@m, 3], %out: f32[@n, 5]) {
// CHECK-NEXT:   loop.for [i0 < @n, i1 < 2] {
// CHECK-NEXT:     %0 = loop.load %x[i0, i1]
// CHECK-NEXT:     loop.store %0, %out[i0, i1]
// CHECK-NEXT:   }
// CHECK-NEXT:   loop.for [i0_2 < @m, i1_2 < 3] {
// CHECK-NEXT:     %1 = loop.load %x_1[i0_2, i1_2]
// CHECK-NEXT:     loop.store %1, %out[i0_2, i1_2 + 2]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%x: f32[@n, 2], %y: f32[@m, 3], %0: f32[@n, 5]) inputs ["input0", "input1"] outputs ["output0"] {
// CHECK-NEXT:   loop.require [@n - @m] == 0, "node 'join' (nn.concat): shapes [@n, 2] and [@m, 3] do not join on axis 1"
// CHECK-NEXT:   loop.call @concat(%x, %y, %0)
// CHECK-NEXT:       for [{op = "concat", sources = ["join"], axis = 1, value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT: }

// -----

// Positions that are data pass a check.
func.func @main(%x: !nn.tensor<f32[5, 2]>, %ids: !nn.tensor<i32[3]>) -> !nn.tensor<f32[3, 2]> {
  %a = nn.gather %x, %ids {axis = 0} : f32[3, 2]
  func.return %a : !nn.tensor<f32[3, 2]>
}
// CHECK:      loop.kernel @gather(%x: f32[5, 2], %x_1: i32[3], %out: f32[3, 2]) {
// CHECK-NEXT:   loop.for [i0 < 3, i1 < 2] {
// CHECK-NEXT:     %0 = loop.load %x_1[i0]
// CHECK-NEXT:     %1 = loop.compute cast %0 : i64
// CHECK-NEXT:     %2 = loop.check %1 < 5
// CHECK-NEXT:     %3 = loop.load %x[%2, i1]
// CHECK-NEXT:     loop.store %3, %out[i0, i1]
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: loop.program @main(%x: f32[5, 2], %ids: i32[3], %0: f32[3, 2]) inputs ["input0", "input1"] outputs ["output0"] {
// CHECK-NEXT:   loop.call @gather(%x, %ids, %0)
// CHECK-NEXT:       for [{op = "gather", sources = [], axis = 0, value = {{[0-9]+}}, operations = {{.*}}}]
// CHECK-NEXT: }
