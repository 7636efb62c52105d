// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s --emit loop | nnopt - | filecheck %s --check-prefix=LOOP

func.func @main(%x: !nn.tensor<f32[@n, 7, 9, 5]>) -> !nn.tensor<f32[@n, 7, 7, 5]> {
  %tiles = nn.winograd_input %x {pads = [1, 0, 1, 0], tile = 2} : f32[@n, 4, 4, 4, 4, 5]
  %image = nn.winograd_output %tiles {sizes = [7, 7], tile = 2} : f32[@n, 7, 7, 5]
  func.return %image : !nn.tensor<f32[@n, 7, 7, 5]>
}

// CHECK:      %tiles = nn.winograd_input %x {pads = [1, 0, 1, 0], tile = 2} : f32[@n, 4, 4, 4, 4, 5]
// CHECK-NEXT: %image = nn.winograd_output %tiles {sizes = [7, 7], tile = 2} : f32[@n, 7, 7, 5]

// Each line of a tile is transformed whole, and an index chooses among the results.
// LOOP-LABEL: loop.kernel @winograd_input_0(
// LOOP:         loop.choose [ph] %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}{{$}}
// LOOP:         loop.choose [pw]
// LOOP-LABEL: loop.kernel @winograd_output_0(
// LOOP:         loop.choose [h mod 2] %{{[0-9]+}}, %{{[0-9]+}}{{$}}
