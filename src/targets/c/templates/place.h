
static inline @element@ *@function@(void *arena) {
    return (@element@ *)@prefix@_arena_at(arena, @offset@);
}
