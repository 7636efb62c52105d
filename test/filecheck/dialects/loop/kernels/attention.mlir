// RUN: nnopt %s | nnopt - | filecheck %s

// Attention with a running softmax, which never stores the matrix of scores. The keys are visited
// in order; the highest score, the sum of the weights and the weighted values so far are state in
// scratch memory, and are rescaled whenever the highest score rises.

loop.kernel @attention(%q: f32[@queries, 16], %k: f32[@keys, 16], %v: f32[@keys, 24], %out: f32[@queries, 24]) {
  %zero = loop.literal 0.0 : f32
  %lowest = loop.literal -inf : f32
  %scale = loop.literal 0.25 : f32
  loop.for [query < @queries parallel] {
    %peak = loop.alloc : f32[]
    %mass = loop.alloc : f32[]
    %mix = loop.alloc : f32[24]
    loop.store %lowest, %peak[]
    loop.store %zero, %mass[]
    loop.for [clear < 24 vector 8] {
      loop.store %zero, %mix[clear]
    }
    loop.for [key < @keys ordered] {
      %dot = loop.reduce add [d < 16 vector 8] : f32 {
        %a = loop.load %q[query, d]
        %b = loop.load %k[key, d]
        %product = loop.compute mul %a, %b : f32
        loop.yield %product
      }
      %score = loop.compute mul %dot, %scale : f32
      %old_peak = loop.load %peak[]
      %new_peak = loop.compute max %old_peak, %score : f32
      loop.store %new_peak, %peak[]
      %drop = loop.compute sub %old_peak, %new_peak : f32
      %decay = loop.compute exp %drop : f32
      %gap = loop.compute sub %score, %new_peak : f32
      %weight = loop.compute exp %gap : f32
      %old_mass = loop.load %mass[]
      %new_mass = loop.compute fma %old_mass, %decay, %weight : f32
      loop.store %new_mass, %mass[]
      loop.for [e < 24 vector 8] {
        %value = loop.load %v[key, e]
        %weighted = loop.compute mul %value, %weight : f32
        %old_mix = loop.load %mix[e]
        %new_mix = loop.compute fma %old_mix, %decay, %weighted : f32
        loop.store %new_mix, %mix[e]
      }
    }
    %total = loop.load %mass[]
    loop.for [finish < 24 vector 8] {
      %mixed = loop.load %mix[finish]
      %result = loop.compute div %mixed, %total : f32
      loop.store %result, %out[query, finish]
    }
  }
}
loop.program @main(%q: f32[@queries, 16], %k: f32[@keys, 16], %v: f32[@keys, 24], %out: f32[@queries, 24]) inputs ["q", "k", "v"] outputs ["out"] {
  loop.call @attention(%q, %k, %v, %out)
}

// CHECK:      %lowest = loop.literal -inf : f32
// CHECK:      loop.for [query < @queries parallel] {
// CHECK-NEXT:   %peak = loop.alloc : f32[]
// CHECK:        loop.for [key < @keys ordered] {
// CHECK-NEXT:     %dot = loop.reduce add [d < 16 vector 8] : f32 {
// CHECK:          %old_peak = loop.load %peak[]
// CHECK:          loop.store %new_peak, %peak[]
