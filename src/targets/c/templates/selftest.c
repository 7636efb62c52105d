/* Runs the model on stored inputs and compares each layer with nnopt's simulation of it.
 *
 * Integers must be equal. Sums are taken in another order, so a float may be off by TOLERANCE times
 * a scale: that of its own size and its terms, and at most the largest of its tensor. The exponents
 * of those scales follow a float32 or float64 vector. Exits with 0 if all agree. Written by nnopt.
 */
#include <stdio.h>
#include <string.h>

#include "@prefix@.h"

#ifndef TOLERANCE
#define TOLERANCE @tolerance@
#endif

@buffers@

#if defined(@PREFIX@_L1_BYTES)
#include "guards.h"
#else
@memory_buffers@
#define raise_guards()
#define guard(layer, finished, result)
#endif

/* Where each tensor starts in golden.o. A layer in a loop or a branch has no vector of its own. */
#define NONE ((size_t)-1)
extern const unsigned char @prefix@_golden[];
#define FRAMES @frames@ /* A model with state runs several in a row. */
static const size_t golden_inputs[FRAMES][@PREFIX@_INPUTS + 1] = {@golden_inputs@};
static const size_t golden_outputs[FRAMES][@PREFIX@_OUTPUTS + 1] = {@golden_outputs@};
static const size_t golden_layers[FRAMES][@PREFIX@_LAYERS + 1] = {@golden_layers@};

static const struct {
    const char *name;
    size_t size;
} types[] = {@types@};

static int failed, checked, frame;

static size_t size_of(const char *type) {
    size_t i = 0;
    while (strcmp(types[i].name, type)) i++;
    return types[i].size;
}

/* How far a float may be off, or -1 for a type that must be equal. A half gets two steps. */
static double tolerance_of(const char *type) {
    double least = !strcmp(type, "float16") ? 1. / 512 : !strcmp(type, "bfloat16") ? 1. / 64 : 0;
    if (!least && strcmp(type, "float32") && strcmp(type, "float64")) return -1;
    return TOLERANCE > least ? TOLERANCE : least;
}

static double from_half(unsigned bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

/* The other types that C lacks are compared and shown as their bits. */
static double element(const unsigned char *data, const char *type, size_t i) {
    size_t size = size_of(type);
    union { float f32; double f64; int8_t i8; int16_t i16; int32_t i32; int64_t i64; uint64_t bits; } x;
    x.bits = 0;
    memcpy(&x, data + i * size, size);
    if (!strcmp(type, "float32")) return x.f32;
    if (!strcmp(type, "float64")) return x.f64;
    if (!strcmp(type, "float16")) return from_half((unsigned)x.bits);
    if (!strcmp(type, "bfloat16")) return x.bits <<= 16, x.f32;
    if (strncmp(type, "int", 3)) return (double)x.bits;
    return size == 1 ? x.i8 : size == 2 ? x.i16 : size == 4 ? x.i32 : (double)x.i64;
}

/* Gives the first element that differs, or `count`. */
static size_t first_difference(
    const unsigned char *got, const unsigned char *want, const char *type, size_t count) {
    size_t size = size_of(type), i;
    double tolerance = tolerance_of(type), largest = 0;
    int is_float = tolerance >= 0;
    for (i = 0; is_float && i < count; i++) {
        double magnitude = fabs(element(want, type, i));
        if (isfinite(magnitude) && magnitude > largest) largest = magnitude;
    }
    for (i = 0; i < count; i++) {
        double a, b, scale;
        if (!memcmp(got + i * size, want + i * size, size)) continue;
        if (!is_float) break;
        a = element(got, type, i), b = element(want, type, i);
        scale = size < 4 ? largest : ldexp(1, want[count * size + i] - 127);
        if (scale > largest) scale = largest;
        if (!(isnan(a) && isnan(b)) && !(fabs(a - b) <= tolerance * scale + 1e-30)) break;
    }
    return i;
}

static void compare(const char *kind, int number, const char *name, const char *sources,
                    const void *result, size_t golden, const char *type, size_t count) {
    const unsigned char *got = (const unsigned char *)result, *want = @prefix@_golden + golden;
    size_t i = failed ? count : first_difference(got, want, type, count);
    if (i == count) return;
    printf("self-test FAILED: %s %d, %s (%s), is the first to differ from the simulation\n", kind,
           number, name, sources);
    printf("element %lu of %lu is %.9g and should be %.9g\n", (unsigned long)i,
           (unsigned long)count, element(got, type, i), element(want, type, i));
    failed = 1;
}

static void check(int i, int finished, const void *result) {
    const @prefix@_layer_info *layer = @prefix@_layer(i);
    guard(i, finished, result);
    if (!finished || golden_layers[frame][i] == NONE) return;
    compare("layer", i, layer->name, layer->sources, result, golden_layers[frame][i],
            layer->type, layer->count);
    checked += frame == 0;
}

static void run_frame(void) {
    int status;
    for (int i = 0; i < @PREFIX@_INPUTS; i++)
        memcpy((void *)inputs[i], @prefix@_golden + golden_inputs[frame][i],
               @prefix@_input(i)->bytes);
    @prefix@_runs = 0;
#if @needs_entropy@ /* Whether some random op has no seed. The golden vectors were drawn with this one. */
    @prefix@_seed = @seed@;
#endif
    raise_guards();
    status = @prefix@_run_observed(@memories@, inputs, outputs, check);
    if (status != 0 && !failed) {
        printf("self-test FAILED: %s\n", @prefix@_error(status));
        failed = 1;
    }
    for (int i = 0; i < @PREFIX@_OUTPUTS; i++) {
        const @prefix@_tensor_info *output = @prefix@_output(i);
        compare("output", i, output->name, output->type, outputs[i], golden_outputs[frame][i],
                output->type, output->count);
    }
}

int main(void) {
    if (!@prefix@_is_supported()) {
        printf("this processor cannot run code for %s\n", @PREFIX@_TARGET);
        return 1;
    }
@place_tensors@@reset@    for (frame = 0; frame < FRAMES && !failed; frame++) run_frame();
    if (FRAMES > 1) printf("%s frame %d of %d\n", failed ? "stopped in" : "ran to", frame, FRAMES);
    if (!failed)
        printf("self-test passed: %d of %d layers and all outputs agree with the simulation\n",
               checked, @PREFIX@_LAYERS);
#ifdef @PREFIX@_L1_BYTES
    if (!failed)
        printf("the guards held, with %d bytes of L1 and %d of L2\n", @PREFIX@_L1_BYTES,
               @PREFIX@_L2_BYTES);
#endif
    return failed;
}
