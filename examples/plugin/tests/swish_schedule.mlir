// RUN: nnopt %s --plugin %S/../swish.py -O2 --target x86-64-v3 --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[100]>, %y: !nn.tensor<f32[100]>) -> (!nn.tensor<f32[100]>, !nn.tensor<f32[100]>) {
  %swish = example.swish %x : f32[100]
  %relu = nn.relu %y : f32[100]
  func.return %swish, %relu : !nn.tensor<f32[100]>, !nn.tensor<f32[100]>
}
// CHECK:      loop.kernel @{{.*}}swish
// CHECK-NEXT:   scheduled [split(i0, 32, group, lane), vectorize(lane, 8)]
// The rules still schedule every other kernel.
// CHECK:      loop.kernel @relu
// CHECK-NOT:    group
