; The thread pool, in LLVM assembly so that installing needs no C compiler.
;
; A job is a range of chunks. Each thread has a slot with an equal share of them, packed in one
; word as (end << 32) | next. It takes chunks from the front of its own slot, so that it works on
; the same part of the data from one kernel to the next, and then from the back of the others'.
; A job is over when its chunks are, so a thread that is asleep or descheduled delays nobody.
;
; The job's task and frame are read only after a chunk has been claimed. The job cannot end while
; a claim is open, so they cannot change under the reader.

%Pool = type {
  i64,        ; 0 threads
  ptr,        ; 1 task
  ptr,        ; 2 frame
  i64,        ; 3 epoch: counts the jobs
  i64,        ; 4 sleepers
  [3 x ptr],  ; 5 GOMP_parallel and omp_get_thread_num, if OpenMP's threads are the workers
  i64,        ; 6 chunks not yet finished
  [7 x i64],
  i64,        ; 8 whether a caller is using the pool
  [7 x i64],
  [16 x i64], ; 10 pthread_mutex_t
  [16 x i64], ; 11 pthread_cond_t
  [0 x [16 x i64]] ; 12 slots, each with a pair of cache lines to itself
}

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.umax.i64(i64, i64)

define i64 @nnopt_pool_bytes(i64 %threads) nounwind {
  %end = getelementptr %Pool, ptr null, i32 0, i32 12, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  ret i64 %bytes
}

; Start the workers of a pool whose memory is zeroed. One that cannot start is simply never heard
; from: the others take its share.
define void @nnopt_pool_start(ptr %pool, i64 %threads) nounwind {
entry:
  %handle = alloca ptr
  store i64 %threads, ptr %pool
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %wakeup = getelementptr %Pool, ptr %pool, i32 0, i32 11
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %wakeup, ptr null)
  br label %next
next:
  %last = phi i64 [0, %entry], [%thread, %create], [%thread, %detach]
  %thread = add i64 %last, 1
  %more = icmp ult i64 %thread, %threads
  br i1 %more, label %create, label %done
create:
  ; A worker finds its pool and its number in the spare words of its slot.
  %identity = getelementptr %Pool, ptr %pool, i32 0, i32 12, i64 %thread, i64 1
  %number = getelementptr i64, ptr %identity, i64 1
  store ptr %pool, ptr %identity
  store i64 %thread, ptr %number
  %status = call i32 @pthread_create(ptr %handle, ptr null, ptr @work, ptr %identity)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %detach, label %next
detach:
  %worker = load ptr, ptr %handle
  call i32 @pthread_detach(ptr %worker)
  br label %next
done:
  ret void
}

define void @nnopt_parallel_for(ptr %pool, ptr %task, ptr %frame, i64 %count) nounwind {
entry:
  %empty = icmp slt i64 %count, 1
  br i1 %empty, label %done, label %check
check:
  %extra = sub i64 %count, 2
  %shareable = icmp ult i64 %extra, 4294967294
  %pooled = icmp ne ptr %pool, null
  %share = and i1 %shareable, %pooled
  br i1 %share, label %acquire, label %alone
acquire:
  %busy = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %taken = atomicrmw xchg ptr %busy, i64 1 acquire
  %ours = icmp eq i64 %taken, 0
  br i1 %ours, label %publish, label %alone
alone:
  call void %task(ptr %frame, i64 0, i64 %count, i64 0)
  br label %done
publish:
  %threads = load i64, ptr %pool
  %task.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %frame.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 6
  store ptr %task, ptr %task.at
  store ptr %frame, ptr %frame.at
  store atomic i64 %count, ptr %unfinished monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %publish], [%thread.next, %deal]
  %begin = phi i64 [0, %publish], [%end, %deal]
  %thread.next = add i64 %thread, 1
  %scaled = mul i64 %count, %thread.next
  %end = udiv i64 %scaled, %threads
  %end.high = shl i64 %end, 32
  %range = or i64 %end.high, %begin
  %slot = getelementptr %Pool, ptr %pool, i32 0, i32 12, i64 %thread
  store atomic i64 %range, ptr %slot release, align 8
  %dealt = icmp eq i64 %thread.next, %threads
  br i1 %dealt, label %choose, label %deal
choose:
  %parallel.at = getelementptr %Pool, ptr %pool, i32 0, i32 5, i32 0
  %parallel = load ptr, ptr %parallel.at
  %has.workers = icmp eq ptr %parallel, null
  br i1 %has.workers, label %announce, label %borrow
borrow:
  %team = trunc i64 %threads to i32
  call void %parallel(ptr @work_as_guest, ptr %pool, i32 %team, i32 0)
  br label %release
announce:
  %epoch = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 4
  atomicrmw add ptr %epoch, i64 1 seq_cst
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %none = icmp eq i64 %asleep, 0
  br i1 %none, label %help, label %wake
wake:
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %wakeup = getelementptr %Pool, ptr %pool, i32 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %wakeup)
  br label %help
help:
  call void @drain(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %help], [%spins.next, %spin]
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %release, label %spin
spin:
  %spins.next = add i64 %spins, 1
  call i1 @relax(i64 %spins.next)
  br label %wait
release:
  store atomic i64 0, ptr %busy release, align 8
  br label %done
done:
  ret void
}

; Each thread of an OpenMP team runs this once for a job.
define internal void @work_as_guest(ptr %pool) nounwind {
  %number.at = getelementptr %Pool, ptr %pool, i32 0, i32 5, i32 1
  %number = load ptr, ptr %number.at
  %narrow = call i32 %number()
  %thread = zext i32 %narrow to i64
  call void @drain(ptr %pool, i64 %thread)
  ret void
}

; Run chunks until no slot has any.
define internal void @drain(ptr %pool, i64 %thread) nounwind {
entry:
  %threads = load i64, ptr %pool
  %task.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %frame.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 6
  br label %look
look:
  %visited = phi i64 [0, %entry], [%visited.next, %move], [%visited, %claim], [%visited, %run]
  %position = add i64 %thread, %visited
  %owner = urem i64 %position, %threads
  %slot = getelementptr %Pool, ptr %pool, i32 0, i32 12, i64 %owner
  %range = load atomic i64, ptr %slot monotonic, align 8
  %next = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %any = icmp ult i64 %next, %end
  br i1 %any, label %claim, label %move
claim:
  ; A quarter of what is left: few claims in all, and small ones at the end.
  %left = sub i64 %end, %next
  %quarter = lshr i64 %left, 2
  %count = call i64 @llvm.umax.i64(i64 %quarter, i64 1)
  %own = icmp eq i64 %visited, 0
  %count.high = shl i64 %count, 32
  %front.taken = add i64 %range, %count
  %back.taken = sub i64 %range, %count.high
  %rest = select i1 %own, i64 %front.taken, i64 %back.taken
  %exchange = cmpxchg ptr %slot, i64 %range, i64 %rest acquire monotonic
  %claimed = extractvalue {i64, i1} %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  %back = sub i64 %end, %count
  %first = select i1 %own, i64 %next, i64 %back
  %stop = add i64 %first, %count
  %task = load ptr, ptr %task.at
  %frame = load ptr, ptr %frame.at
  call void %task(ptr %frame, i64 %first, i64 %stop, i64 %thread)
  atomicrmw sub ptr %unfinished, i64 %count release
  br label %look
move:
  %visited.next = add i64 %visited, 1
  %more = icmp ult i64 %visited.next, %threads
  br i1 %more, label %look, label %done
done:
  ret void
}

; A worker spins for half a millisecond after each job, which spans the gap to the next kernel,
; and then sleeps, so that an idle model uses no processor time.
define internal ptr @work(ptr %identity) nounwind {
entry:
  %pool = load ptr, ptr %identity
  %number = getelementptr i64, ptr %identity, i64 1
  %thread = load i64, ptr %number
  %epoch = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %sleepers = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %wakeup = getelementptr %Pool, ptr %pool, i32 0, i32 11
  br label %job
job:
  %seen = load atomic i64, ptr %epoch acquire, align 8
  call void @drain(ptr %pool, i64 %thread)
  %idle.since = call i64 @nnopt_nanoseconds()
  br label %poll
poll:
  %spins = phi i64 [0, %job], [%spins.next, %spin], [%spins.next, %clock]
  %current = load atomic i64, ptr %epoch monotonic, align 8
  %same = icmp eq i64 %current, %seen
  br i1 %same, label %spin, label %job
spin:
  %spins.next = add i64 %spins, 1
  %yielded = call i1 @relax(i64 %spins.next)
  br i1 %yielded, label %clock, label %poll
clock:
  %now = call i64 @nnopt_nanoseconds()
  %idle = sub i64 %now, %idle.since
  %patient = icmp ult i64 %idle, 500000
  br i1 %patient, label %poll, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %recheck
recheck:
  %latest = load atomic i64, ptr %epoch seq_cst, align 8
  %still = icmp eq i64 %latest, %seen
  br i1 %still, label %sleep, label %resume
sleep:
  call i32 @pthread_cond_wait(ptr %wakeup, ptr %mutex)
  br label %recheck
resume:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %job
}

; One step of a spin. Now and then it gives up the core, in case the awaited thread needs it, and
; says so.
define internal i1 @relax(i64 %spins) nounwind {
entry:
  %phase = and i64 %spins, 255
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret i1 true
pause:
  call void @spin_hint()
  ret i1 false
}

; By the real-time clock, whose number is the same on every system. A jump only ends a spin early.
define i64 @nnopt_nanoseconds() nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 0, ptr %time)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %scaled = mul i64 %seconds, 1000000000
  %total = add i64 %scaled, %fraction
  ret i64 %total
}
