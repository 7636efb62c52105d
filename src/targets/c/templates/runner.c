/* Runs the model once for nnopt itself. runtime/boards/model.py describes the two files. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "laps.h"

@buffers@

#if defined(@PREFIX@_L1_BYTES) && !defined(NNOPT_COUNTING)
#include "guards.h"
#else
@memory_buffers@
#define raise_guards()
#define guard lap
#endif

static void transfer(int file, void *data, size_t size, int writes) {
    char *next = data;
    while (size > 0) {
        ssize_t moved = writes ? write(file, next, size) : read(file, next, size);
        if (moved <= 0) exit(3);
        next += moved;
        size -= (size_t)moved;
    }
}

static void transfer_state(int file, int writes) {
#ifdef @PREFIX@_STATE_BYTES
    const uintptr_t slack = @state_alignment@ - 1;
    transfer(file, (void *)(((uintptr_t)state + slack) & ~slack), sizeof state - slack, writes);
#else
    (void)file, (void)writes;
#endif
}

int main(void) {
    const uintptr_t slack = @PREFIX@_ALIGNMENT - 1;
    const int64_t *context = (const int64_t *)(((uintptr_t)arena + slack) & ~slack);
    const char *unit = counter_start();
    int file = open("request", O_RDONLY);
    raise_guards();
    memset(arena, 0xA5, @arena_bytes@); /* A caller's arena need not hold zeros. */
@place_tensors@    transfer(file, &@prefix@_runs, sizeof @prefix@_runs, 0);
#if @needs_entropy@
    transfer(file, &@prefix@_seed, sizeof @prefix@_seed, 0);
#endif
    for (int i = 0; i < @PREFIX@_INPUTS; i++)
        transfer(file, (void *)inputs[i], @prefix@_input(i)->bytes, 0);
    transfer_state(file, 0);
    close(file);

    counter_t started = counter_read();
    int status = @prefix@_run_observed(@memories@, inputs, outputs, guard);
    counter_t total = counter_read() - started;

    int64_t words[] = {status, context[@fault_index@], context[@fault_extent@],
                       unit && !strcmp(unit, "instructions"), (int64_t)total};
    file = open("reply", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    transfer(file, words, sizeof words, 1);
    transfer(file, laps, @PREFIX@_LAYERS * sizeof *laps, 1);
    for (int i = 0; i < @PREFIX@_OUTPUTS; i++)
        transfer(file, outputs[i], @prefix@_output(i)->bytes, 1);
    transfer_state(file, 1);
    return close(file) ? 3 : 0;
}
