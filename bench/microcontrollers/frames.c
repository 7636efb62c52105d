/* Runs the model on each frame of the file `inputs`, and writes the results to `outputs`.
 * It prints the bytes of RAM that the caller supplies, and those of stack that a run touched. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

#define PAINT 0xC5A5C5A5u
#define PAINTED_WORDS 4096

static size_t supplied;

static void *buffer(size_t bytes) {
    supplied += bytes;
    return memset(malloc(bytes + 1), 0xA5, bytes);
}

/* The plugin starts or stops counting at each call. */
__attribute__((noipa)) void switch_counting(void) {}

static inline volatile uint32_t *stack_pointer(void) {
    volatile uint32_t *pointer;
#ifdef __riscv
    __asm__ volatile("mv %0, sp" : "=r"(pointer));
#else
    __asm__ volatile("mov %0, sp" : "=r"(pointer));
#endif
    return pointer;
}

int main(void) {
    const void *inputs[MODEL_INPUTS + 1];
    void *outputs[MODEL_OUTPUTS + 1], *arena = buffer(MODEL_SHARED_ARENA_BYTES);
    int source = open("inputs", O_RDONLY);
    int sink = open("outputs", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    size_t deepest = 0;
#ifdef MODEL_STATE_BYTES
    void *state = buffer(MODEL_STATE_BYTES);
    model_reset(state);
#define MEMORIES arena, state
#else
#define MEMORIES arena
#endif
    for (int i = 0; i < MODEL_INPUTS; i++) inputs[i] = model_arena_input(arena, i);
    for (int i = 0; i < MODEL_OUTPUTS; i++) outputs[i] = model_arena_output(arena, i);

    for (int frame = 0; frame < FRAMES; frame++) {
        for (int i = 0; i < MODEL_INPUTS; i++)
            read(source, (void *)inputs[i], model_input(i)->bytes);
        volatile uint32_t *top = stack_pointer(), *word;
        for (word = top - PAINTED_WORDS; word < top; word++) *word = PAINT;
        switch_counting();
        int status = model_run(MEMORIES, TENSORS);
        switch_counting();
        for (word = top - PAINTED_WORDS; word < top && *word == PAINT;) word++;
        if (status != 0 || top - word == PAINTED_WORDS) return 1;
        if ((size_t)(top - word) > deepest) deepest = top - word;
        for (int i = 0; i < MODEL_OUTPUTS; i++) write(sink, outputs[i], model_output(i)->bytes);
    }
    printf("supplied %zu stack %zu\n", supplied, deepest * sizeof(uint32_t));
    return close(sink);
}
