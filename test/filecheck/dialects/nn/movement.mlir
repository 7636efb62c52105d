// RUN: nnopt %s | nnopt - | filecheck %s

// The ops that make or move elements, with sizes that are expressions of symbols.

func.func @main(%x: !nn.tensor<f32[@n, 3, @w]>, %positions: !nn.tensor<i32[5, 2]>) -> !nn.tensor<f32[@n, 5, 2, @w]> {
  %floats = nn.constant [-0.0, inf, -inf, nan, 1.0e-45, 3.4028235e+38] : f32[2, 3]
  %double = nn.constant [0.1] : f64[]
  %flags = nn.constant [true, false] : i1[2]
  %lowest = nn.constant [-9223372036854775808] : i64[1]
  %highest = nn.constant [18446744073709551615] : ui64[1]
  %empty = nn.constant [] : i8[0, 4]
  %stored = nn.constant "layer.0/weight" : f32[64, 64]
  %sizes = nn.sizes {values = [@n, 3 * @w + 1], shape = [2]} : i64[2]
  %iota = nn.iota {count = min(512, @w)} : i64[min(512, @w)]
  %reshape = nn.reshape %x {shape = [@n * @w, 3]} : f32[@n * @w, 3]
  %transpose = nn.transpose %x {order = [2, 0, 1]} : f32[@w, @n, 3]
  %broadcast = nn.broadcast %double {shape = [@n, 2]} : f64[@n, 2]
  %slice = nn.slice %x {starts = [0, 2, 0], sizes = [@n, 3, (@w + 1) floordiv 2], steps = [1, -1, 2]} : f32[@n, 3, (@w + 1) floordiv 2]
  %pad = nn.pad %x {pads = [0, 1, 0, 0, -1, @w mod 2], fill = -inf} : f32[@n, 3, @w + @w mod 2]
  %concat = nn.concat %x, %x, %x {axis = 2} : f32[@n, 3, 3 * @w]
  %gather = nn.gather %x, %positions {axis = 1} : f32[@n, 5, 2, @w]
  func.return %gather : !nn.tensor<f32[@n, 5, 2, @w]>
}

// CHECK-LABEL: @main(
// CHECK-NEXT:   %floats = nn.constant [-0.0, inf, -inf, nan, 1.0e-45, 3.4028235e+38] : f32[2, 3]
// CHECK-NEXT:   %double = nn.constant [0.1] : f64[]
// CHECK-NEXT:   %flags = nn.constant [true, false] : i1[2]
// CHECK-NEXT:   %lowest = nn.constant [-9223372036854775808] : i64[1]
// CHECK-NEXT:   %highest = nn.constant [18446744073709551615] : ui64[1]
// CHECK-NEXT:   %empty = nn.constant [] : i8[0, 4]
// CHECK-NEXT:   %stored = nn.constant "layer.0/weight" : f32[64, 64]
// CHECK-NEXT:   %sizes = nn.sizes {values = [@n, 3 * @w + 1], shape = [2]} : i64[2]
// CHECK-NEXT:   %iota = nn.iota {count = min(512, @w)} : i64[min(512, @w)]
// CHECK-NEXT:   %reshape = nn.reshape %x {shape = [@n * @w, 3]} : f32[@n * @w, 3]
// CHECK-NEXT:   %transpose = nn.transpose %x {order = [2, 0, 1]} : f32[@w, @n, 3]
// CHECK-NEXT:   %broadcast = nn.broadcast %double {shape = [@n, 2]} : f64[@n, 2]
// CHECK-NEXT:   %slice = nn.slice %x {starts = [0, 2, 0], sizes = [@n, 3, (@w + 1) floordiv 2], steps = [1, -1, 2]} : f32[@n, 3, (@w + 1) floordiv 2]
// CHECK-NEXT:   %pad = nn.pad %x {pads = [0, 1, 0, 0, -1, @w mod 2], fill = -inf} : f32[@n, 3, @w + @w mod 2]
// CHECK-NEXT:   %concat = nn.concat %x, %x, %x {axis = 2} : f32[@n, 3, 3 * @w]
// CHECK-NEXT:   %gather = nn.gather %x, %positions {axis = 1} : f32[@n, 5, 2, @w]
// CHECK-NEXT:   func.return %gather :
