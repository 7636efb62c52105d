; In place of the pool, for a board with several cores. It needs no atomics: each thread's share of
; a loop follows from its number.

%Job = type {ptr, ptr, i32, i32}  ; The task, its frame, its iterations and its threads.

@library.threads = internal global i32 @threads@

declare i32 @llvm.smin.i32(i32, i32)
declare i32 @llvm.umin.i32(i32, i32)

define ptr @library.pool() nounwind {
  ret ptr @library.threads
}

define void @library.limit_threads(i32 %most) nounwind {
  %fewer = call i32 @llvm.smin.i32(i32 %most, i32 @threads@)
  store i32 %fewer, ptr @library.threads
  ret void
}

; The hook's default, which takes the shares in turn.
define void @library.fork(i32 %threads, ptr %share, ptr %job) nounwind noinline {
entry:
  br label %next
next:
  %thread = phi i32 [0, %entry], [%following, %next]
  call void %share(ptr %job, i32 %thread)
  %following = add i32 %thread, 1
  %more = icmp slt i32 %following, %threads
  br i1 %more, label %next, label %done
done:
  ret void
}

; The first `extra` threads take one more iteration than the others.
define internal void @library.share(ptr %job, i32 %thread) nounwind {
entry:
  %fields = load %Job, ptr %job
  %task = extractvalue %Job %fields, 0
  %frame = extractvalue %Job %fields, 1
  %count = extractvalue %Job %fields, 2
  %threads = extractvalue %Job %fields, 3
  %is.needed = icmp ult i32 %thread, %threads
  br i1 %is.needed, label %run, label %done
run:
  %each = udiv i32 %count, %threads
  %extra = urem i32 %count, %threads
  %even = mul i32 %thread, %each
  %odd = call i32 @llvm.umin.i32(i32 %thread, i32 %extra)
  %begin = add i32 %even, %odd
  %has.extra = icmp ult i32 %thread, %extra
  %one = zext i1 %has.extra to i32
  %length = add i32 %each, %one
  %end = add i32 %begin, %length
  %begin.word = zext i32 %begin to i64
  %end.word = zext i32 %end to i64
  %thread.word = zext i32 %thread to i64
  call void %task(ptr %frame, i64 %begin.word, i64 %end.word, i64 %thread.word)
  br label %done
done:
  ret void
}

define void @nnopt_parallel_for(ptr %pool, ptr %task, ptr %frame, i64 %count) nounwind {
entry:
  %job = alloca %Job
  %empty = icmp slt i64 %count, 1
  br i1 %empty, label %done, label %choose
choose:
  %iterations = trunc i64 %count to i32
  %most = load i32, ptr @library.threads
  %threads = call i32 @llvm.smin.i32(i32 %most, i32 %iterations)
  %several = icmp sgt i32 %threads, 1
  %has.pool = icmp ne ptr %pool, null
  %fits = icmp ult i64 %count, 2147483648
  %may.share = and i1 %has.pool, %fits
  %shares = and i1 %may.share, %several
  br i1 %shares, label %fork, label %alone
fork:
  %with.task = insertvalue %Job poison, ptr %task, 0
  %with.frame = insertvalue %Job %with.task, ptr %frame, 1
  %with.count = insertvalue %Job %with.frame, i32 %iterations, 2
  %fields = insertvalue %Job %with.count, i32 %threads, 3
  store %Job %fields, ptr %job
  call void @library.fork(i32 %threads, ptr @library.share, ptr %job)
  br label %done
alone:
  call void %task(ptr %frame, i64 0, i64 %count, i64 0)
  br label %done
done:
  ret void
}
