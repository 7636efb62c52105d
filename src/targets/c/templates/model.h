/* A neural network, compiled by nnopt for @target@. Link with @prefix@.o and @libraries@.
 *
 * It uses no heap. The weights are constants, and all working memory is in the caller's arena.
@rounding@ */
#ifndef @PREFIX@_NNOPT_H
#define @PREFIX@_NNOPT_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
@checks@
#ifdef __cplusplus
extern "C" {
#endif

#define @PREFIX@_TARGET "@target@"
#define @PREFIX@_ARENA_BYTES @arena_bytes@
#define @PREFIX@_WEIGHT_BYTES @weight_bytes@
#define @PREFIX@_ALIGNMENT @alignment@ /* Tensors are fastest on it, but need only their type's. */
#define @PREFIX@_THREADS @threads@
#define @PREFIX@_INPUTS @input_count@
#define @PREFIX@_OUTPUTS @output_count@
#define @PREFIX@_LAYERS @layer_count@

/* Tensors are dense, with the last axis varying fastest. A LAYOUT names the axes where the model
 * shows what they are. An element stands for (element - ZERO_POINT) * SCALE. */

@tensors@@tiles@@fork@@state@
/* Runs the model. The arena has @PREFIX@_ARENA_BYTES bytes at any address. It keeps nothing between
 * runs, so models may take turns in one; runs at the same time need one each. An output of your own
 * may overlap no other buffer. Returns 0, or a status that @prefix@_error explains. */
int @prefix@_run(@parameters@);
@shared@
/* Called before each layer and, with `finished` set, after it. */
typedef void (*@prefix@_observer)(int layer, int finished, const void *result);

/* The same as @prefix@_run, with the tensors in arrays and an observer, which may be NULL. */
int @prefix@_run_observed(
    @memories@, const void *const *inputs, void *const *outputs, @prefix@_observer observer);

/* Call this before the first run to use fewer than @PREFIX@_THREADS threads in all. */
void @prefix@_limit_threads(int threads);

/* A model with random ops counts its runs here, and draws its numbers from the count. */
extern uint64_t @prefix@_runs;

/* Only a model with unseeded random ops defines this, and they draw from it too. While it is 0,
   each run asks the operating system. A board has none, so set it from a hardware source there. */
extern uint64_t @prefix@_seed;

/* Whether this processor has the instructions that the code needs. */
static inline int @prefix@_is_supported(void) {
@support_checks@    return 1;
}

/* The model as data, for programs that serve any model. A position out of range gives NULL. */

typedef struct {
    const char *name, *type, *layout;
    int rank;
    size_t shape[@most_axes@], count, bytes;
    float scale;
    int zero_point;
} @prefix@_tensor_info;

typedef struct {
    const char *name, *sources; /* The kernel, and the source model's nodes that it computes. */
    uint64_t operations;
    const char *type; /* Of its result, which has `count` elements. */
    size_t count;
} @prefix@_layer_info;

static inline const @prefix@_tensor_info *@prefix@_input(int position) {
    static const @prefix@_tensor_info table[] = {
@input_rows@        {NULL, NULL, NULL, 0, {0}, 0, 0, 0, 0},
    };
    return position >= 0 && position < @PREFIX@_INPUTS ? &table[position] : NULL;
}

static inline const @prefix@_tensor_info *@prefix@_output(int position) {
    static const @prefix@_tensor_info table[] = {
@output_rows@        {NULL, NULL, NULL, 0, {0}, 0, 0, 0, 0},
    };
    return position >= 0 && position < @PREFIX@_OUTPUTS ? &table[position] : NULL;
}

static inline const @prefix@_layer_info *@prefix@_layer(int position) {
    static const @prefix@_layer_info table[] = {
@layer_rows@        {NULL, NULL, 0, NULL, 0},
    };
    return position >= 0 && position < @PREFIX@_LAYERS ? &table[position] : NULL;
}

/* A status above 0 is one more than the position of the layer that met a bad index. */
static inline const char *@prefix@_error(int status) {
    switch (status) {
    case 0: return "no error";
@error_cases@    default: return status > 0 ? "an index is out of range" : "unknown status";
    }
}

#ifdef __cplusplus
}
#endif

#endif
