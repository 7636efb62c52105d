// RUN: nnopt %s -O2 --target x86-64-v3 --threads 1 --emit llvm | filecheck %s

func.func @main(%x: !nn.tensor<f32[24, 40]>, %narrow: !nn.tensor<f32[24, 3]>) -> (!nn.tensor<f32[40, 24]>, !nn.tensor<f32[3, 24]>) {
  %y = nn.transpose %x {order = [1, 0]} : f32[40, 24]
  %z = nn.transpose %narrow {order = [1, 0]} : f32[3, 24]
  func.return %y, %z : !nn.tensor<f32[40, 24]>, !nn.tensor<f32[3, 24]>
}

// Squares are loaded by rows and turned with shuffles. Three columns are not worth that, and
// each is picked out of three whole vectors.
// CHECK:     llvm.func {{.*}}transpose(
// CHECK-NOT:   gather
// CHECK:       llvm.shufflevector {{.*}} [1, 3, 5, 7, 9, 11, 13, 15]
// CHECK-NOT:   gather
// CHECK:     llvm.func {{.*}}transpose_v2
// CHECK-NOT:   gather
// CHECK:       llvm.shufflevector {{.*}} [0, 3, 6, 0, 0, 0, 0, 0]
// CHECK-NOT:   gather
