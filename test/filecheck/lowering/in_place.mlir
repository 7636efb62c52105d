// RUN: nnopt %s --split-input-file | nnopt - --split-input-file -p nn-to-loop | xdsl-opt --split-input-file | filecheck %s

// A carried tensor grows in its own buffer, and the kernel writes only the new row.
func.func @main(%x: !nn.tensor<f32[1, 4]>) -> !nn.tensor<f32[@n + 1, 4]> {
  %all = nn.for [1000] (%x) sizes [@n = 0 then @n + 1] {
  ^bb0(%step: !nn.tensor<i64[]>, %rows: !nn.tensor<f32[@n + 1, 4]>):
    %longer = nn.concat %rows, %x {axis = 0} : f32[@n + 2, 4]
    nn.yield %longer
  }
  func.return %all : !nn.tensor<f32[@n + 1, 4]>
}
// CHECK:      loop.kernel @concat(%x: f32[1, 4], %out: f32[@n + 2, 4]) {
// CHECK-NEXT:   loop.for [i1 < 4] {
// CHECK-NEXT:     %0 = loop.load %x[0, i1]
// CHECK-NEXT:     loop.store %0, %out[@n + 1, i1]
// CHECK:        loop.assign [@n = 0]
// CHECK-NEXT:   [[ROWS:%\w+]] = loop.alloc : f32[@n + 1, 4]
// CHECK:        loop.repeat {{.*}} < 1000 {
// CHECK-NEXT:     [[LONGER:%\w+]] = loop.resize [[ROWS]] : f32[@n + 2, 4]
// CHECK-NEXT:     loop.call @concat(%x, [[LONGER]])
// CHECK-NOT:      loop.copy
// CHECK:          loop.assign [@n = @n + 1]
// CHECK-NEXT:   }
// CHECK-NEXT:   loop.publish [[ROWS]]

// -----

// Of two live extensions of one tensor, only the first can be in place.
func.func @main(%x: !nn.tensor<f32[1]>, %y: !nn.tensor<f32[1]>) -> !nn.tensor<f32[@n + 1]> {
  %all = nn.for [9] (%x) sizes [@n = 0 then @n + 1] {
  ^bb0(%step: !nn.tensor<i64[]>, %rows: !nn.tensor<f32[@n + 1]>):
    %a = nn.concat %rows, %x {axis = 0} : f32[@n + 2]
    %b = nn.concat %rows, %y {axis = 0} : f32[@n + 2]
    %sum = nn.add %a, %b : f32[@n + 2]
    nn.yield %sum
  }
  func.return %all : !nn.tensor<f32[@n + 1]>
}
// CHECK:      loop.repeat
// CHECK-NEXT:   [[A:%\w+]] = loop.resize [[ROWS:%\w+]] : f32[@n + 2]
// CHECK-NEXT:   loop.call @concat(%x, [[A]])
// CHECK:        [[B:%\w+]] = loop.alloc : f32[@n + 2]
// CHECK-NEXT:   loop.call @concat_{{.*}}([[ROWS]], %y, [[B]])

// -----

// A scatter overwrites the carried tensor, and a value whose old one is dead takes its place.
func.func @main(%x: !nn.tensor<f32[9]>, %u: !nn.tensor<f32[]>) -> (!nn.tensor<f32[9]>, !nn.tensor<f32[]>) {
  %table, %last = nn.for [9] (%x, %u) {
  ^bb0(%step: !nn.tensor<i64[]>, %old: !nn.tensor<f32[9]>, %v: !nn.tensor<f32[]>):
    %new = nn.scatter %old, %step, %v : f32[9]
    %next = nn.cast %step {to = f32} : f32[]
    nn.yield %new, %next
  }
  func.return %table, %last : !nn.tensor<f32[9]>, !nn.tensor<f32[]>
}
// CHECK:      loop.program @main(%x: f32[9], %u: f32[], [[TABLE:%\w+]]: f32[9], [[LAST:%\w+]]: f32[])
// CHECK:        loop.repeat [[STEP:%\w+]] < 9 {
// CHECK-NEXT:     loop.call @scatter([[STEP]], [[LAST]], [[TABLE]])
// CHECK-NOT:      loop.copy
// CHECK:          loop.call @cast([[STEP]], [[LAST]])
// CHECK-NOT:      loop.copy

// -----

// An input, a tensor that is read later, and one that the next iteration reads stay as they are.
func.func @main(%x: !nn.tensor<f32[9]>, %i: !nn.tensor<i64[]>, %u: !nn.tensor<f32[]>) -> !nn.tensor<f32[9, 9]> {
  %a = nn.scatter %x, %i, %u : f32[9]
  %b = nn.scatter %a, %i, %u {combine = add} : f32[9]
  %c = nn.add %a, %b : f32[9]
  %rows = nn.for [9] () {
  ^bb0(%step: !nn.tensor<i64[]>):
    %row = nn.scatter %c, %step, %u : f32[9]
    nn.yield %row
  }
  func.return %rows : !nn.tensor<f32[9, 9]>
}
// CHECK:      loop.program
// CHECK:        loop.call @scatter(%x, %i, %u, [[A:%\w+]])
// CHECK:        loop.call @scatter_{{.*}}([[A]], %i, %u, {{%\w+}})
// CHECK:        loop.call @add({{.*}}, [[C:%\w+]])
// CHECK:          loop.call @scatter([[C]], {{%\w+}}, %u, {{%\w+}})
