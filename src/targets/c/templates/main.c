/* An example of calling the model, written by nnopt. It is yours to change.
 *
 * It runs on made-up inputs and prints the first values of each output. On Linux,
 *
 *     ./example INPUT... [OUTPUT...]
 *
 * reads each input from a file of raw elements instead, and writes each output to one.
 */
#include <stdio.h>

#include "@prefix@.h"

@memory_buffers@
@buffers@
@float_buffer@
#define MADE_UP(i) ((float)((i) % 17) / 16)

#define SHOW(TENSOR, elements)                                  \
    do {                                                        \
        printf("%s:", TENSOR##_NAME);                           \
        for (size_t i = 0; i != TENSOR##_COUNT && i < 10; i++)  \
            printf(" %g", (double)elements[i]);                 \
        printf(TENSOR##_COUNT > 10 ? " ...\n" : "\n");          \
    } while (0)

#ifdef __linux__
/* Gives 0 if the file has been read or written whole. */
static int transfer(const char *path, void *data, const @prefix@_tensor_info *tensor, int writes) {
    FILE *file = fopen(path, writes ? "wb" : "rb");
    int whole;
    if (!file) {
        perror(path);
        return 1;
    }
    whole = writes ? fwrite(data, 1, tensor->bytes, file) == tensor->bytes
                   : fread(data, 1, tensor->bytes, file) == tensor->bytes && fgetc(file) == EOF;
    if (fclose(file) == 0 && whole) return 0;
    fprintf(stderr, "%s: '%s' is %zu bytes of %s\n", path, tensor->name, tensor->bytes, tensor->type);
    return 1;
}
#endif

int main(int argc, char **argv) {
    int status;
    if (!@prefix@_is_supported()) {
        printf("this processor cannot run code for %s\n", @PREFIX@_TARGET);
        return 1;
    }
@fill_inputs@#ifdef __linux__
    if (argc > 1 && argc != 1 + @PREFIX@_INPUTS && argc != 1 + @PREFIX@_INPUTS + @PREFIX@_OUTPUTS) {
        fprintf(stderr, "give %d input files, and then %d output files or none\n", @PREFIX@_INPUTS,
                @PREFIX@_OUTPUTS);
        return 2;
    }
    for (int i = 0; i < @PREFIX@_INPUTS && argc > 1; i++)
        if (transfer(argv[1 + i], (void *)inputs[i], @prefix@_input(i), 0)) return 1;
#else
    (void)argc, (void)argv, (void)inputs, (void)outputs;
#endif

@reset@    status = @prefix@_run(@arguments@);
    if (status != 0) {
        printf("error: %s\n", @prefix@_error(status));
        return 1;
    }

@show_outputs@#ifdef __linux__
    for (int i = 0; 1 + @PREFIX@_INPUTS + i < argc; i++)
        if (transfer(argv[1 + @PREFIX@_INPUTS + i], outputs[i], @prefix@_output(i), 1)) return 1;
#endif
    return 0;
}
