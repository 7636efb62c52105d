/* Guards that hold a tiled model to its budget and to the rules of DMA. Written by nnopt.
 *
 * L1 and the arena have exactly the header's sizes, and lie between fences. The copy hooks act as
 * the worst DMA that is allowed: a copy spoils its destination when it starts, and moves the data
 * only at the wait. So a tile that is used too early, or reused too soon, gives wrong results.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FENCE 1025 /* One past a multiple of 8, so that the model needs its memory's last byte. */
#define FENCE_BYTE 0xC3
#define POISON 0x7F /* A large number as an integer and as a float. */
#define MAX_PENDING 1024

static uint64_t fenced_arena[(@PREFIX@_ARENA_BYTES + 2 * FENCE) / 8 + 1];
static uint64_t fenced_l1[(@PREFIX@_L1_BYTES + 2 * FENCE) / 8 + 1];
static unsigned char *const arena = (unsigned char *)fenced_arena + FENCE;
static unsigned char *const l1 = (unsigned char *)fenced_l1 + FENCE;
#ifdef @PREFIX@_STATE_BYTES
static unsigned char state[@PREFIX@_STATE_BYTES];
#endif

typedef struct {
    unsigned char *to;
    const unsigned char *from;
    size_t bytes, rows, to_stride, from_stride;
} guarded_copy;

static guarded_copy pending[@PREFIX@_CHANNELS][MAX_PENDING];
static size_t pending_count[@PREFIX@_CHANNELS];
static int running; /* The layer's position. */

static void require(int condition, const char *fault) {
    const @prefix@_layer_info *layer = @prefix@_layer(running);
    if (condition) return;
    printf("guard FAILED: in layer %d, %s (%s), %s\n", running, layer->name, layer->sources, fault);
    exit(4);
}

static int lies_in(const void *start, size_t size, const void *memory, size_t memory_size) {
    return size <= memory_size && (uintptr_t)start - (uintptr_t)memory <= memory_size - size;
}

static int is_writable_l2(const void *start, size_t size) {
    int found = lies_in(start, size, arena, @PREFIX@_ARENA_BYTES);
    for (int i = 0; i < @PREFIX@_OUTPUTS; i++)
        found |= lies_in(start, size, outputs[i], @prefix@_output(i)->bytes);
    return found;
}

/* Whatever else is read must fit, all together, in a block as large as the weights. */
static int is_readable(const void *start, size_t size) {
    static uintptr_t low = UINTPTR_MAX, high;
    int found = is_writable_l2(start, size);
    for (int i = 0; i < @PREFIX@_INPUTS; i++)
        found |= lies_in(start, size, inputs[i], @prefix@_input(i)->bytes);
#ifdef @PREFIX@_STATE_BYTES
    found |= lies_in(start, size, state, sizeof state);
#endif
    if (found) return 1;
    if ((uintptr_t)start < low) low = (uintptr_t)start;
    if ((uintptr_t)start + size > high) high = (uintptr_t)start + size;
    return high - low <= @PREFIX@_WEIGHT_BYTES;
}

void @prefix@_copy_start(int channel, void *to, const void *from, size_t bytes, size_t rows,
                         size_t to_stride, size_t from_stride) {
    const size_t written = (rows - 1) * to_stride + bytes, read = (rows - 1) * from_stride + bytes;
    guarded_copy copy = {(unsigned char *)to, (const unsigned char *)from, bytes, rows, to_stride,
                         from_stride};
    require(channel >= 0 && channel < @PREFIX@_CHANNELS && bytes && rows, "a copy is malformed");
    require(lies_in(to, written, l1, @PREFIX@_L1_BYTES)
                ? is_readable(from, read)
                : lies_in(from, read, l1, @PREFIX@_L1_BYTES) && is_writable_l2(to, written),
            "a copy leaves its memory");
    if (pending_count[channel] == MAX_PENDING) @prefix@_copy_wait(channel);
    pending[channel][pending_count[channel]++] = copy;
    for (size_t row = 0; row < rows; row++) memset(copy.to + row * to_stride, POISON, bytes);
}

void @prefix@_copy_wait(int channel) {
    require(channel >= 0 && channel < @PREFIX@_CHANNELS, "a wait is for no channel");
    while (pending_count[channel] > 0) {
        const guarded_copy *copy = &pending[channel][--pending_count[channel]];
        for (size_t row = 0; row < copy->rows; row++)
            memcpy(copy->to + row * copy->to_stride, copy->from + row * copy->from_stride,
                   copy->bytes);
    }
}

static int fences_stand(const unsigned char *memory, size_t size) {
    for (size_t i = 0; i < FENCE; i++)
        if ((memory - FENCE)[i] != FENCE_BYTE || memory[size + i] != FENCE_BYTE) return 0;
    return 1;
}

static void raise_guards(void) {
    memset(fenced_arena, FENCE_BYTE, sizeof fenced_arena);
    memset(fenced_l1, FENCE_BYTE, sizeof fenced_l1);
}

/* An observer. */
static void guard(int layer, int finished, const void *result) {
    (void)result;
    running = layer;
    if (!finished) {
        memset(l1, POISON, @PREFIX@_L1_BYTES); /* No layer may count on what another left there. */
        return;
    }
    for (int channel = 0; channel < @PREFIX@_CHANNELS; channel++)
        require(!pending_count[channel], "a copy is never waited for");
    require(fences_stand(l1, @PREFIX@_L1_BYTES), "something is written outside L1");
    require(fences_stand(arena, @PREFIX@_ARENA_BYTES), "something is written outside the arena");
}
