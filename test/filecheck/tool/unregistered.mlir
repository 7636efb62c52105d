// RUN: nnopt %s -p fold,canonicalize,recognize,layout,fuse --allow-unregistered-dialect --split-input-file --verify-diagnostics | filecheck %s
// RUN: not nnopt %s --split-input-file 2>&1 | filecheck %s --check-prefix=REFUSED
// RUN: not nnopt %s --allow-unregistered-dialect --split-input-file --emit loop 2>&1 | filecheck %s --check-prefix=LOWERED

// Graph passes work around an unknown op, and keep it although nothing reads its result.
// CHECK-LABEL: func.func @main
// CHECK:      %x, %count = "test.source"() {mode = #test.mode<"fast">} : () -> (!nn.tensor<f32[2]>, !test.count)
// CHECK:      %[[Y:.*]] = nn.fused
// CHECK-NEXT:   nn.neg
// CHECK-NEXT:   nn.exp
// CHECK:      "test.sink"(%[[Y]], %count)
// CHECK:        "test.end"
// REFUSED: unregistered.mlir:16:16: the op test.source is not registered; {{.*}} --allow-unregistered-dialect
// LOWERED: unregistered.mlir:16:16: 'test.source' op is not registered
func.func @main() {
  %x, %count = "test.source"() {mode = #test.mode<"fast">} : () -> (!nn.tensor<f32[2]>, !test.count)
  %a = nn.neg %x : f32[2]
  %b = nn.exp %a : f32[2]
  %unused = "test.sink"(%b, %count) ({
    "test.end"() : () -> ()
  }) : (!nn.tensor<f32[2]>, !test.count) -> i32
  func.return
}

// -----

// CHECK: "test.alone"
"test.alone"() : () -> ()

// -----

// The flag is for other dialects, and does not hide a misspelt op of ours.
// expected-error@+1 {{the op nn.rellu is not registered}}
"nn.rellu"() : () -> ()

// -----

// expected-error@+1 {{write it in generic form}}
test.custom
