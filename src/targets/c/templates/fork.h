
/* Each parallel loop runs through this hook. Define it to use the board's cores; the default makes
 * the calls in turn, on the caller's core.
 *
 * It must call task(argument, i) once for each i below `threads`, which is 2 to @PREFIX@_THREADS,
 * on any cores and in any order, and return when all have ended. A call with a larger i does
 * nothing. The tasks must see what the caller wrote before, its stack included, and the caller
 * what they wrote. They never wait for each other, and need no thread-local storage. */
void @prefix@_fork(int threads, void (*task)(void *argument, int thread), void *argument);
