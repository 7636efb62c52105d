// RUN: nnopt %s --state auto | nnopt - | filecheck %s
// RUN: nnopt %s --state auto --emit loop | nnopt - | filecheck %s --check-prefix LOOP
// RUN: nnopt %s | filecheck %s --check-prefix PLAIN

// Pairing records the state, and gives its batch axis the symbol of the other input's.
// The cache's axis grows, so it keeps a symbol of its own.

func.func @main(%x: !nn.tensor<f32[@n, 1]> {nn.name = "x"}, %h: !nn.tensor<f32[@m, 1]> {nn.name = "h"}, %past: !nn.tensor<f32[@n, @t]> {nn.name = "past"})
    -> (!nn.tensor<f32[@m, 1]> {nn.name = "hn"}, !nn.tensor<f32[@n, @t + 1]> {nn.name = "present"}) {
  %hn = nn.neg %h : f32[@m, 1]
  %present = nn.concat %past, %x {axis = 1} : f32[@n, @t + 1]
  func.return %hn, %present : !nn.tensor<f32[@m, 1]>, !nn.tensor<f32[@n, @t + 1]>
}

// CHECK:      nn.format = 2
// CHECK-SAME: nn.state = #loop.record<[{input = "h", output = "hn", fill = 0}, {input = "past", output = "present", fill = 0}]>
// CHECK:      nn.neg %h : f32[@n, 1]
// CHECK-NEXT: nn.concat %past, %x {axis = 1} : f32[@n, @t + 1]

// LOOP: nn.format = 2{{.*}}nn.state =

// PLAIN:     nn.format = 1
// PLAIN-NOT: nn.state
// PLAIN:     nn.neg %h : f32[@m, 1]
