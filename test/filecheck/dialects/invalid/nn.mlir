// RUN: nnopt %s --split-input-file --verify-diagnostics
// Each rule of the nn dialect refuses the op that breaks it.

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{the result is f32[2, 3], not f32[3, 2]}}
  %y = nn.neg %x : f32[3, 2]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{expected an element type}}
  %y = nn.neg %x : f24[2, 3]
  func.return
}

// -----

func.func @main(%half: !nn.tensor<f16[3]>) {
  // expected-error@+1 {{neg is not defined for f16}}
  %y = nn.neg %half : f16[3]
  func.return
}

// -----

func.func @main(%half: !nn.tensor<f16[3]>) {
  // expected-error@+1 {{add is not defined for f16}}
  %y = nn.add %half, %half : f16[3]
  func.return
}

// -----

func.func @main(%halves: !nn.tensor<f16[3, 3]>) {
  // expected-error@+1 {{f16}}
  %y = nn.matmul %halves, %halves : f16[3, 3]
  func.return
}

// -----

func.func @main(%half: !nn.tensor<f16[3]>) {
  // expected-error@+1 {{f16}}
  %y = nn.reduce %half {kind = sum, axes = [0]} : f16[1]
  func.return
}

// -----

func.func @main(%half: !nn.tensor<f16[3]>) {
  // expected-error@+1 {{add is not defined for f16}}
  %y = nn.cumulative %half {combine = add, axis = 0} : f16[3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{must keep the number of bits}}
  %y = nn.bitcast %x {to = i64} : i64[2, 3]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{signed integers}}
  %y = nn.check_index %v {extent = 3} : i64[4]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{signed integers}}
  %y = nn.scatter %v, %v, %v : f32[4]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>, %i: !nn.tensor<i32[3]>) {
  // expected-error@+1 {{the updates must have the shape [3], not [4]}}
  %y = nn.scatter %v, %i, %v : f32[4]
  func.return
}

// -----

func.func @main(%i: !nn.tensor<i32[3]>) {
  // expected-error@+1 {{combine with one of}}
  %y = nn.scatter %i, %i, %i {combine = sub} : i32[3]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{axis 1 does not exist}}
  %y = nn.cumulative %v {combine = add, axis = 1} : f32[4]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{operand 'condition'}}
  %y = nn.if (%v) {
    nn.yield %v
  } {
    nn.yield %v
  }
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>, %v: !nn.tensor<f32[4]>, %flag: !nn.tensor<i1[]>) {
  // expected-error@+1 {{a branch's results must be}}
  %y = nn.if (%flag) {
    nn.yield %v
  } {
    nn.yield %x
  }
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>, %flag: !nn.tensor<i1[]>) {
  %y = nn.if (%flag) {
    nn.yield %v
  } {
    // expected-error@+1 {{not a terminator}}
    %a = nn.neg %v : f32[4]
  }
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>, %v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{the carried values must be}}
  %y = nn.for [2] (%v) {
  ^bb0(%step: !nn.tensor<i64[]>, %carried: !nn.tensor<f32[4]>):
    nn.yield %x
  }
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{the arguments must be}}
  %y = nn.for [2] (%x) {
  ^bb0(%step: !nn.tensor<i64[]>, %carried: !nn.tensor<f32[4]>):
    nn.yield %x
  }
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{cannot be negative}}
  %y = nn.for [-1] (%v) {
  ^bb0(%step: !nn.tensor<i64[]>, %carried: !nn.tensor<f32[4]>):
    nn.yield %v
  }
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{the first carried value}}
  %y = nn.while (%v) {
  ^bb0(%a: !nn.tensor<f32[4]>):
    nn.yield %a
  }
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{only sizes of zero or more and @symbols}}
  %y = nn.neg %x : f32[n, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{has no parameter 'axis'}}
  %y = nn.neg %x {axis = 0} : f32[2, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{operand}}
  %y = nn.neg %x, %x : f32[2, 3]
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{missing}}
  %y = nn.neg %missing : f32[2, 3]
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{defined}}
  %y = nn.neg %y : f32[2, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{axis}}
  %y = nn.softmax %x : f32[2, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>, %v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{do not broadcast}}
  %y = nn.add %x, %v : f32[2, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>, %i: !nn.tensor<i32[3]>) {
  // expected-error@+1 {{one element type}}
  %y = nn.add %x, %i : f32[2, 3]
  func.return
}

// -----

func.func @main(%i: !nn.tensor<i32[3]>) {
  // expected-error@+1 {{exp is not defined for i32}}
  %y = nn.exp %i : i32[3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{the condition must be i1}}
  %y = nn.select %x, %x, %x : f32[2, 3]
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{needs 2 values, not 1}}
  %y = nn.constant [1.0] : f32[2]
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{256 is not a value of ui8}}
  %y = nn.constant [256] : ui8[]
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{a constant has a static shape}}
  %y = nn.constant "w" : f32[@n]
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{must hold 2 values}}
  %y = nn.sizes {values = [1, 2], shape = [3]} : i64[3]
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{a divisor must be positive}}
  %y = nn.iota {count = @n floordiv 0} : i64[1]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{cannot reshape [2, 3] to [5]}}
  %y = nn.reshape %x {shape = [5]} : f32[5]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{not an order of the axes}}
  %y = nn.transpose %x {order = [0, 0]} : f32[2, 2]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{does not broadcast}}
  %y = nn.broadcast %x {shape = [3]} : f32[3]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{reaches outside}}
  %y = nn.slice %v {starts = [2], sizes = [2], steps = [2]} : f32[2]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{reaches outside}}
  %y = nn.slice %v {starts = [0], sizes = [2], steps = [-1]} : f32[2]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{needs 4 pads}}
  %y = nn.pad %x {pads = [1, 1]} : f32[4, 3]
  func.return
}

// -----

func.func @main(%i: !nn.tensor<i32[3]>) {
  // expected-error@+1 {{0.5 is not a value}}
  %y = nn.pad %i {pads = [1, 1], fill = 0.5} : i32[5]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{the result would have the shape}}
  %y = nn.pad %v {pads = [-3, -3]} : f32[0]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>, %v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{do not join on axis 0}}
  %y = nn.concat %x, %v {axis = 0} : f32[6]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>, %v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{signed integers}}
  %y = nn.gather %x, %v {axis = 0} : f32[4, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{cannot multiply}}
  %y = nn.matmul %x, %x : f32[2, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{the kind must be one of}}
  %y = nn.reduce %x {kind = median, axes = [0]} : f32[1, 3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{distinct and ascending}}
  %y = nn.reduce %x {kind = sum, axes = [1, 0]} : f32[1, 1]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>) {
  // expected-error@+1 {{axis 2 does not exist}}
  %y = nn.softmax %x {axis = 2} : f32[2, 3]
  func.return
}

// -----

func.func @main(%i: !nn.tensor<i32[3]>) {
  // expected-error@+1 {{cannot be i32}}
  %y = nn.layer_norm %i {epsilon = 0.1} : i32[3]
  func.return
}

// -----

func.func @main(%x: !nn.tensor<f32[2, 3]>, %v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{has 3 channels}}
  %y = nn.batch_norm %x, %v, %v, %v, %v {axis = 1, epsilon = 0.1} : f32[2, 3]
  func.return
}

// -----

func.func @main(%image: !nn.tensor<f32[1, 2, 5]>, %narrow: !nn.tensor<f32[3, 1, 3]>) {
  // expected-error@+1 {{expect 1 input channels}}
  %y = nn.conv %image, %narrow {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 3, 3]
  func.return
}

// -----

func.func @main(%image: !nn.tensor<f32[1, 2, 5]>, %narrow: !nn.tensor<f32[3, 1, 3]>) {
  // expected-error@+1 {{2 equal groups}}
  %y = nn.conv %image, %narrow {groups = 2, strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 3, 3]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>, %image: !nn.tensor<f32[1, 2, 5]>, %w: !nn.tensor<f32[3, 2, 3]>) {
  // expected-error@+1 {{need a bias of that size}}
  %y = nn.conv %image, %w, %v {strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 3, 3]
  func.return
}

// -----

func.func @main(%image: !nn.tensor<f32[1, 2, 5]>) {
  // expected-error@+1 {{larger than the padded}}
  %y = nn.max_pool %image {window = [6], strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 0]
  func.return
}

// -----

func.func @main(%image: !nn.tensor<f32[1, 2, 5]>) {
  // expected-error@+1 {{does not suit}}
  %y = nn.max_pool %image {window = [2, 2], strides = [1], pads = [0, 0], dilations = [1]} : f32[1, 2, 4]
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{a group holds tensor ops}}
  %y = nn.fused : f32[4] {
    nn.yield %v
  }
  func.return
}

// -----

func.func @main(%v: !nn.tensor<f32[4]>) {
  // expected-error@+1 {{result of its last op}}
  %y = nn.fused : f32[4] {
    %a = nn.neg %v : f32[4]
    nn.yield %v
  }
  func.return
}

// -----

func.func @main() {
  // expected-error@+1 {{constants stay outside}}
  %y = nn.fused : f32[] {
    %a = nn.constant [1.0] : f32[]
    nn.yield %a
  }
  func.return
}

// -----

func.func private @twice()
// expected-error@+1 {{redefinition of the symbol @twice}}
func.func private @twice()
func.func private @once()
