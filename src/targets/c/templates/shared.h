
/* To save memory, the inputs and the outputs may lie in the arena, which then needs
 * SHARED_ARENA_BYTES. These functions give their places, to be passed to @prefix@_run with that arena.
 * A run overwrites the inputs there, and writing the next inputs may overwrite the outputs. */
#define @PREFIX@_SHARED_ARENA_BYTES @shared_arena_bytes@

static inline void *@prefix@_arena_at(void *arena, size_t offset) {
    return (unsigned char *)arena + (0 - (uintptr_t)arena) % @PREFIX@_ALIGNMENT + offset;
}
@places@
/* The same by position. One that is out of range gives NULL. */
static inline void *@prefix@_arena_input(void *arena, int position) {
    switch (position) {
@input_cases@    default: return (void)arena, (void *)NULL;
    }
}

static inline void *@prefix@_arena_output(void *arena, int position) {
    switch (position) {
@output_cases@    default: return (void)arena, (void *)NULL;
    }
}
