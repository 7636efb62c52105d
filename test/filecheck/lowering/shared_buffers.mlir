// RUN: nnopt %s -p fuse,nn-to-loop | filecheck %s

builtin.module attributes {nn.shared = #loop.record<[{input = "cache", output = "updated"}, {input = "kept", output = "changed"}]>} {
  func.func @main(%at: !nn.tensor<i64[1]> {nn.name = "at"}, %row: !nn.tensor<f32[1, 4]> {nn.name = "row"}, %cache: !nn.tensor<f32[2, 3, 4]> {nn.name = "cache"}, %kept: !nn.tensor<f32[5, 4]> {nn.name = "kept"}) -> (!nn.tensor<f32[6, 4]> {nn.name = "updated"}, !nn.tensor<f32[5, 4]> {nn.name = "changed"}, !nn.tensor<f32[5, 4]> {nn.name = "sum"}) {
    %rows = nn.reshape %cache {shape = [6, 4]} : f32[6, 4]
    %updated = nn.scatter %rows, %at, %row : f32[6, 4]
    %changed = nn.scatter %kept, %at, %row : f32[5, 4]
    %sum = nn.add %kept, %changed : f32[5, 4]
    func.return %updated, %changed, %sum : !nn.tensor<f32[6, 4]>, !nn.tensor<f32[5, 4]>, !nn.tensor<f32[5, 4]>
  }
}

// The kernel does not take the old cache, and so writes only the row.
// CHECK: loop.kernel @scatter(%x: i64[1], %x_1: f32[1, 4], %out: f32[6, 4])

// An input that is read after its update stays as it is until the end.
// CHECK: loop.kernel @scatter_v2(%x: f32[5, 4], %x_1: i64[1], %x_2: f32[1, 4], %out: f32[5, 4])
// CHECK: loop.call @add
// CHECK: loop.copy
