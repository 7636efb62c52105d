; Each run asks the system, so that a forked process does not repeat its parent's numbers.

@library.seed = global i64 0

declare i32 @getentropy(ptr, i64)

define i64 @library.entropy() nounwind {
entry:
  %word = alloca i64
  %seed = load i64, ptr @library.seed
  store i64 %seed, ptr %word
  %unset = icmp eq i64 %seed, 0
  br i1 %unset, label %draw, label %done
draw:
  call i32 @getentropy(ptr %word, i64 8)
  br label %done
done:
  %entropy = load i64, ptr %word
  ret i64 %entropy
}
