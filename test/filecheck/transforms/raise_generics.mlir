// RUN: nnopt %s --split-input-file -p raise-generics | filecheck %s

func.func @window(%a: !nn.tensor<f32[9, 3]>, %b: !nn.tensor<f32[2, 3, 5]>) -> !nn.tensor<f32[4, 5]> {
  %0 = nn.generic (%a, %b) : f32[4, 5] {
  ^bb0(%x: !loop.buffer<f32[9, 3]>, %w: !loop.buffer<f32[2, 3, 5]>):
    %zero = loop.literal 0.0 : f32
    %sum = loop.reduce add [r < 2, c < 3] : f32 {
      %1 = loop.load %x[2 * i0 + r, c]
      %2 = loop.load %w[r, c, i1]
      %3 = loop.compute mul %1, %2 : f32
      loop.yield %3
    }
    %4 = loop.compute max %zero, %sum : f32
    loop.yield %4
  }
  func.return %0 : !nn.tensor<f32[4, 5]>
}

// CHECK-LABEL: @window
// CHECK:       nn.conv {{.*}}strides = [2]{{.*}}channels_last = true} : f32[1, 4, 5]
// CHECK-NEXT:  nn.relu

// -----

// As whole tensors, the differences would be 50 times the size of an operand.
func.func @distances(%a: !nn.tensor<f32[50, 8]>) -> !nn.tensor<f32[50, 50]> {
  %0 = nn.generic (%a) : f32[50, 50] {
  ^bb0(%x: !loop.buffer<f32[50, 8]>):
    %sum = loop.reduce add [k < 8] : f32 {
      %1 = loop.load %x[i0, k]
      %2 = loop.load %x[i1, k]
      %3 = loop.compute sub %1, %2 : f32
      %4 = loop.compute mul %3, %3 : f32
      loop.yield %4
    }
    %5 = loop.compute sqrt %sum : f32
    loop.yield %5
  }
  func.return %0 : !nn.tensor<f32[50, 50]>
}

// CHECK-LABEL: @distances
// CHECK-NEXT:  nn.generic
// CHECK:       nn.sqrt

// -----

func.func @softmax(%x: !nn.tensor<f32[2, 3, 4]>) -> !nn.tensor<f32[6, 4]> {
  %peak = nn.reduce %x {kind = max, axes = [2]} : f32[2, 3, 1]
  %rows = nn.reshape %x {shape = [6, 4]} : f32[6, 4]
  %column = nn.reshape %peak {shape = [6, 1]} : f32[6, 1]
  %shifted = nn.sub %rows, %column : f32[6, 4]
  %powers = nn.exp %shifted : f32[6, 4]
  %total = nn.reduce %powers {kind = sum, axes = [1]} : f32[6, 1]
  %y = nn.div %powers, %total : f32[6, 4]
  func.return %y : !nn.tensor<f32[6, 4]>
}

// CHECK-LABEL: @softmax
// CHECK-NEXT:  nn.softmax %x {axis = 2}
// CHECK-NEXT:  nn.reshape

// -----

func.func @other_axis(%x: !nn.tensor<f32[4, 4]>) -> !nn.tensor<f32[4, 4]> {
  %peak = nn.reduce %x {kind = max, axes = [0]} : f32[1, 4]
  %shifted = nn.sub %x, %peak : f32[4, 4]
  %powers = nn.exp %shifted : f32[4, 4]
  %total = nn.reduce %powers {kind = sum, axes = [1]} : f32[4, 1]
  %y = nn.div %powers, %total : f32[4, 4]
  func.return %y : !nn.tensor<f32[4, 4]>
}

// CHECK-LABEL: @other_axis
// CHECK-NOT:   nn.softmax

// -----

func.func @means(%x: !nn.tensor<f32[3, 4]>) -> (!nn.tensor<f32[3, 1]>, !nn.tensor<f32[3, 1]>) {
  %four = nn.constant [4.0] : f32[]
  %three = nn.constant [3.0] : f32[]
  %total = nn.reduce %x {kind = sum, axes = [1]} : f32[3, 1]
  %mean = nn.div %total, %four : f32[3, 1]
  %unbiased = nn.div %total, %three : f32[3, 1]
  func.return %mean, %unbiased : !nn.tensor<f32[3, 1]>, !nn.tensor<f32[3, 1]>
}

// CHECK-LABEL: @means
// CHECK:       nn.reduce %x {kind = mean
// CHECK-NEXT:  nn.div %total, %three

// -----

// The bias moves up to the product. The operand that is no constant stays where it is.
func.func @views(%x: !nn.tensor<f32[5, 4]>, %y: !nn.tensor<f32[2, 5, 2]>) -> !nn.tensor<f32[2, 5, 2]> {
  %bias = nn.constant [1.0, 2.0, 3.0, 4.0] : f32[2, 1, 2]
  %heads = nn.reshape %x {shape = [5, 2, 2]} : f32[5, 2, 2]
  %turned = nn.transpose %heads {order = [1, 0, 2]} : f32[2, 5, 2]
  %0 = nn.add %turned, %bias : f32[2, 5, 2]
  %1 = nn.mul %0, %y : f32[2, 5, 2]
  func.return %1 : !nn.tensor<f32[2, 5, 2]>
}

// CHECK-LABEL: @views
// CHECK:       nn.add %x, %{{.*}} : f32[5, 4]
// CHECK:       nn.transpose
// CHECK-NEXT:  nn.mul

// -----

func.func @batch(%x: !nn.tensor<f32[6, 4, 4]>) -> (!nn.tensor<f32[2, 3, 4, 4]>, !nn.tensor<f32[6, 16]>) {
  %0 = nn.matmul %x, %x : f32[6, 4, 4]
  %1 = nn.tanh %0 : f32[6, 4, 4]
  %2 = nn.reshape %1 {shape = [2, 3, 4, 4]} : f32[2, 3, 4, 4]
  %3 = nn.exp %x : f32[6, 4, 4]
  %4 = nn.matmul %3, %x : f32[6, 4, 4]
  %5 = nn.reshape %4 {shape = [6, 16]} : f32[6, 16]
  func.return %2, %5 : !nn.tensor<f32[2, 3, 4, 4]>, !nn.tensor<f32[6, 16]>
}

// CHECK-LABEL: @batch
// CHECK:       nn.matmul {{.*}} : f32[2, 3, 4, 4]
// CHECK-NEXT:  nn.tanh
// CHECK:       nn.matmul {{.*}} : f32[6, 4, 4]

// -----

func.func @signs(%x: !nn.tensor<ui8[1, 1, 4]>, %w: !nn.tensor<i8[1, 1, 3]>, %f: !nn.tensor<f32[2]>)
    -> (!nn.tensor<i32[1, 1, 4]>, !nn.tensor<ui8[2]>) {
  %0 = nn.cast %x {to = i8} : i8[1, 1, 4]
  %1 = nn.pad %0 {pads = [0, 0, 1, 0, 0, 1], fill = -128} : i8[1, 1, 6]
  %2 = nn.cast %1 {to = ui8} : ui8[1, 1, 6]
  %3 = nn.conv %2, %w {strides = [1], pads = [0, 0], dilations = [1], widening = true} : i32[1, 1, 4]
  %4 = nn.cast %f {to = i8} : i8[2]
  %5 = nn.cast %4 {to = ui8} : ui8[2]
  func.return %3, %5 : !nn.tensor<i32[1, 1, 4]>, !nn.tensor<ui8[2]>
}

// CHECK-LABEL: @signs
// CHECK-NEXT:  nn.pad %x {{.*}}fill = 128} : ui8[1, 1, 6]
// CHECK-NEXT:  nn.conv {{.*}}fill = 128
// A float saturates, so its two casts stay.
// CHECK-NEXT:  nn.cast %f {to = i8}
// CHECK-NEXT:  nn.cast
