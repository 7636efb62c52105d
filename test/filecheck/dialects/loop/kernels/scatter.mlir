// RUN: nnopt %s | nnopt - | filecheck %s

// Add rows of updates to a copy of the data, at positions that are themselves data. Positions may
// repeat, so the updates are ordered, and each passes a check before it is used as an index.

loop.kernel @scatter_add(%data: f32[10, 6], %positions: i64[@updates], %updates: f32[@updates, 6], %out: f32[10, 6]) {
  loop.for [i < 10, j < 6] {
    %copy = loop.load %data[i, j]
    loop.store %copy, %out[i, j]
  }
  loop.for [u < @updates ordered] {
    %position = loop.load %positions[u]
    %row = loop.check %position < 10
    loop.for [c < 6 vector 4] {
      %old = loop.load %out[%row, c]
      %update = loop.load %updates[u, c]
      %new = loop.compute add %old, %update : f32
      loop.store %new, %out[%row, c]
    }
  }
}
loop.program @main(%data: f32[10, 6], %positions: i64[@updates], %updates: f32[@updates, 6], %out: f32[10, 6]) inputs ["data", "positions", "updates"] outputs ["out"] {
  loop.call @scatter_add(%data, %positions, %updates, %out)
}

// CHECK:      loop.for [u < @updates ordered] {
// CHECK-NEXT:   %position = loop.load %positions[u]
// CHECK-NEXT:   %row = loop.check %position < 10
// CHECK:          %old = loop.load %out[%row, c]
// CHECK:          loop.store %new, %out[%row, c]
