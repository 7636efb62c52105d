/* Prints what each layer of the model costs on this processor. Written by nnopt. */
#include <stdio.h>
#include <string.h>

#include "laps.h"

#ifndef RUNS
#define RUNS @runs@ /* The table gives their mean. One more comes first, to warm the caches. */
#endif

#if defined(NNOPT_QEMU) && @harts@ > 1
#define HAS_HARTS
extern uint64_t harts_overlap; /* See harts.c. */
#endif

@memory_buffers@
@buffers@

/* A board's printf may know neither 64-bit numbers nor floats. */
static void print_number(uint64_t number, int decimals, int width) {
    char text[24], *start = text + sizeof text - 1;
    *start = '\0';
    for (int digit = 0; number || digit <= decimals; digit++, number /= 10) {
        if (decimals && digit == decimals) *--start = '.';
        *--start = (char)('0' + number % 10);
    }
    printf(" %*s", width, start);
}

static void print_row(const char *name, uint64_t count, uint64_t operations, const char *note) {
    printf("%-32s", name);
    if (count) print_number((count + RUNS - 1) / RUNS, 0, 15);
    else printf(" %15s", "-");
    print_number(operations / RUNS, 0, 15);
    if (count) print_number((operations * 1000 + count / 2) / count, 3, 10);
    else printf(" %10s", "-");
    printf("  %s\n", note);
}

int main(void) {
    const char *unit = counter_start();
    uint64_t count = 0, operations = 0;
    int stalled = 0;
    if (!@prefix@_is_supported()) {
        printf("this processor cannot run code for %s\n", @PREFIX@_TARGET);
        return 1;
    }
@place_tensors@@reset@    for (int run = 0; run <= RUNS; run++) {
        int status;
        for (int i = 0; i < @PREFIX@_INPUTS; i++) /* A run may overwrite them. */
            memset((void *)inputs[i], 0, @prefix@_input(i)->bytes);
        status = @prefix@_run_observed(@memories@, inputs, outputs, run ? lap : NULL);
        if (status != 0) {
            printf("error: %s\n", @prefix@_error(status));
            return 1;
        }
    }

    printf("%-32s %15s %15s %10s  %s\n", "layer", unit ? unit : "count", "operations", "ops/count",
           "source nodes");
    for (int i = 0; i < @PREFIX@_LAYERS; i++) {
        const @prefix@_layer_info *layer = @prefix@_layer(i);
        uint64_t counted = unit ? laps[i].count : 0, done = layer->operations * laps[i].calls;
        print_row(layer->name, counted, done, laps[i].calls ? layer->sources : "(did not run)");
        count += counted;
        operations += done;
        stalled += laps[i].calls && !counted;
    }
    print_row("total", count, operations, "");
#ifdef HAS_HARTS
    printf("%-32s", "longest path on @harts@ harts");
    print_number(count / RUNS - harts_overlap / (RUNS + 1), 0, 15);
    printf("\n");
#endif
    if (!unit) printf("the counter does not advance, so nothing was measured; see counter.h\n");
    else if (stalled) printf("the counter did not advance during %d of the layers\n", stalled);
    else if (!strcmp(unit, "instructions")) printf("QEMU counts instructions, not cycles\n");
    return !unit;
}
