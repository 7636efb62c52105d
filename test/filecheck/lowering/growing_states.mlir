// RUN: nnopt %s --state new=old --state turned=whole -p nn-to-loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[2, 1, 4]> {nn.name = "x"}, %old: !nn.tensor<f32[2, @past, 4]> {nn.name = "old"}, %whole: !nn.tensor<f32[2, @other, 4]> {nn.name = "whole"}) -> (!nn.tensor<f32[2, @past + 1, 4]> {nn.name = "new"}, !nn.tensor<f32[2, @other + 1, 4]> {nn.name = "turned"}) {
  %new = nn.concat %old, %x {axis = 1} : f32[2, @past + 1, 4]
  %turned = nn.concat %x, %whole {axis = 1} : f32[2, @other + 1, 4]
  func.return %new, %turned : !nn.tensor<f32[2, @past + 1, 4]>, !nn.tensor<f32[2, @other + 1, 4]>
}

// CHECK: {input = "old", output = "new", fill = 0, axis = 1}, {input = "whole", output = "turned", fill = 0}

// The growing axis comes first, and the kernel writes one row.
// CHECK: loop.kernel @concat(%x: f32[2, 1, 4], %out: f32[@past + 1, 2, 4])
// CHECK: loop.store %{{.*}}, %out[@past,

// A state that grows at its front is written whole.
// CHECK: loop.kernel @concat_v2({{.*}}%out: f32[2, @other + 1, 4])

// CHECK: loop.copy %old
