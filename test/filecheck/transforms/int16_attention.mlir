// RUN: nnopt %s -p 'int16-products{everywhere=true}' | filecheck %s

func.func @main(%q: !nn.tensor<f32[3, 2]>, %k: !nn.tensor<f32[2, 4]>, %v: !nn.tensor<f32[4, 2]>, %by_key: !nn.tensor<f32[1, 4]>, %by_query: !nn.tensor<f32[3, 4]>) -> (!nn.tensor<f32[3, 2]>, !nn.tensor<f32[3, 2]>) {
  // The channels' scales need the mask, so the product moves behind it.
  // CHECK: nn.neg %by_key
  // CHECK: nn.scaled_matmul
  // CHECK: nn.softmax
  // CHECK: nn.scaled_matmul
  %0 = nn.matmul %q, %k : f32[3, 4]
  %mask = nn.neg %by_key : f32[1, 4]
  %1 = nn.add %0, %mask : f32[3, 4]
  %2 = nn.softmax %1 {axis = 1} : f32[3, 4]
  %3 = nn.matmul %2, %v : f32[3, 2]

  // Through those scales, a key would reach the queries that may not see it.
  // CHECK-COUNT-2: nn.matmul
  %4 = nn.matmul %q, %k : f32[3, 4]
  %5 = nn.add %4, %by_query : f32[3, 4]
  %6 = nn.softmax %5 {axis = 1} : f32[3, 4]
  %7 = nn.matmul %6, %v : f32[3, 2]
  func.return %3, %7 : !nn.tensor<f32[3, 2]>, !nn.tensor<f32[3, 2]>
}
