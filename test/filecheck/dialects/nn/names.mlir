// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s --emit loop | nnopt - | filecheck %s --check-prefix=LOWERED

// Names from a source model may hold any character, and survive in groups too.

func.func @main(%x: !nn.tensor<f32[@"batch size", @min]> {nn.name = "input:0"}) -> (!nn.tensor<f32[@"batch size", @min]> {nn.name = "say \"größe\""}) {
  %group = nn.fused : f32[@"batch size", @min] {
    %a = nn.exp %x : f32[@"batch size", @min] loc("/layer.0/Exp")
    %b = nn.neg %a : f32[@"batch size", @min] loc(fused["back\\slash", "two\0Alines"])
    nn.yield %b
  }
  func.return %group : !nn.tensor<f32[@"batch size", @min]>
}

// CHECK:      (%x: !nn.tensor<f32[@"batch size", @min]> {nn.name = "input:0"})
// CHECK-SAME: {nn.name = "say \22gr\C3\B6\C3\9Fe\22"}
// CHECK-NEXT: %group = nn.fused : f32[@"batch size", @min] {
// CHECK-NEXT:   %a = nn.exp %x : f32[@"batch size", @min] loc("/layer.0/Exp")
// CHECK-NEXT:   %b = nn.neg %a : f32[@"batch size", @min] loc(fused["back\\slash", "two\0Alines"])
// CHECK-NEXT:   nn.yield %b

// LOWERED:      inputs ["input:0"] outputs ["say \22gr\C3\B6\C3\9Fe\22"]
// LOWERED:      sources = ["/layer.0/Exp"]
// LOWERED-SAME: sources = ["back\\slash", "two\0Alines"]
