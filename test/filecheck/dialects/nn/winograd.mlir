// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s --emit loop | nnopt - | filecheck %s --check-prefix=LOOP

func.func @main(%x: !nn.tensor<f32[@n, 7, 9, 5]>) -> !nn.tensor<f32[@n, 7, 7, 5]> {
  %tiles = nn.winograd_input %x {pads = [1, 0, 1, 0], tile = 2} : f32[@n, 4, 4, 4, 4, 5]
  %image = nn.winograd_output %tiles {sizes = [7, 7], tile = 2} : f32[@n, 7, 7, 5]
  %scales = nn.constant [1.0, 1.0, 2.0, 2.0, 4.0] : f32[5]
  %energy = nn.block_energy %x, %scales {starts = [1, 0], counts = [5, 5]} : f32[@n, 5, 5]
  %floor = nn.block_floor %energy, %x, %scales {gain = 0.25, starts = [1, 0], counts = [5, 5]} : f32[@n, 5, 5]
  %safe = nn.range_check %energy, %floor {window = 2, ratio = 256.0, limit = 1024.0} : i1[]
  func.return %image : !nn.tensor<f32[@n, 7, 7, 5]>
}

// CHECK:      %tiles = nn.winograd_input %x {pads = [1, 0, 1, 0], tile = 2} : f32[@n, 4, 4, 4, 4, 5]
// CHECK-NEXT: %image = nn.winograd_output %tiles {sizes = [7, 7], tile = 2} : f32[@n, 7, 7, 5]
// CHECK:      %energy = nn.block_energy %x, %scales {starts = [1, 0], counts = [5, 5]} : f32[@n, 5, 5]
// CHECK-NEXT: %floor = nn.block_floor %energy, %x, %scales {gain = 0.25, starts = [1, 0], counts = [5, 5]} : f32[@n, 5, 5]
// CHECK-NEXT: %safe = nn.range_check %energy, %floor {window = 2, ratio = 256.0, limit = 1024.0} : i1[]

// Each line of a tile is transformed whole, and an index chooses among the results.
// LOOP-LABEL: loop.kernel @conv3x3_winograd_input(
// LOOP:         loop.choose [ph] %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}}{{$}}
// LOOP:         loop.choose [pw]
// LOOP-LABEL: loop.kernel @conv3x3_winograd_output(
// LOOP:         loop.choose [h mod 2] %{{[0-9]+}}, %{{[0-9]+}}{{$}}
