    for (int i = 0; i < @PREFIX@_INPUTS; i++) inputs[i] = @prefix@_arena_input(arena, i);
    for (int i = 0; i < @PREFIX@_OUTPUTS; i++) outputs[i] = @prefix@_arena_output(arena, i);
