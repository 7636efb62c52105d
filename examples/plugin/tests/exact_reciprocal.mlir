// RUN: nnopt %s --plugin %S/../kernel_passes.py -p fuse,exact-reciprocal --emit loop | filecheck %s

func.func @main(%x: !nn.tensor<f32[8]>) -> !nn.tensor<f32[8]> {
  %four = nn.constant [4.0] : f32[]
  %three = nn.constant [3.0] : f32[]
  %quarter = nn.div %x, %four : f32[8]
  %twelfth = nn.div %quarter, %three : f32[8]
  func.return %twelfth : !nn.tensor<f32[8]>
}
// CHECK: [[FACTOR:%.*]] = loop.literal 0.25
// CHECK: loop.compute mul %{{.*}}, [[FACTOR]]
// CHECK: loop.compute div
