; A board has no system to ask for entropy.

@library.seed = hidden global i64 0

define i64 @library.entropy() nounwind {
  %seed = load i64, ptr @library.seed
  ret i64 %seed
}
