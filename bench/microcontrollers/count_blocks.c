/* A QEMU plugin that counts how often each block of guest code runs.
 *
 * It counts only between one call of the function at `switch=ADDRESS` and the next. At exit it
 * writes a line for each block to the file `blocks`: how often it ran, how often it ended in a
 * jump, and the addresses of its instructions.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Distributions do not package qemu-plugin.h, so this declares the little that is used. */
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*)(uint64_t, void *), void *);
size_t qemu_plugin_tb_n_insns(const void *tb);
void *qemu_plugin_tb_get_insn(const void *tb, size_t position);
uint64_t qemu_plugin_insn_vaddr(const void *instruction);
size_t qemu_plugin_insn_size(const void *instruction);

int qemu_plugin_version = PLUGIN_VERSION;

typedef struct Block {
    struct Block *older;
    uint64_t runs, jumps, end;
    size_t length;
    uint64_t addresses[];
} Block;

static Block *newest, *previous;
static uint64_t switch_address;
static int is_counting;

static void run(unsigned cpu, void *data) {
    Block *block = data;
    if (previous && previous->end != block->addresses[0]) previous->jumps++;
    if (block->addresses[0] == switch_address) is_counting = !is_counting;
    previous = is_counting ? block : NULL;
    block->runs += is_counting;
}

static void translate(uint64_t id, void *tb) {
    size_t length = qemu_plugin_tb_n_insns(tb);
    Block *block = calloc(1, sizeof *block + length * sizeof *block->addresses);
    for (size_t i = 0; i < length; i++) {
        void *instruction = qemu_plugin_tb_get_insn(tb, i);
        block->addresses[i] = qemu_plugin_insn_vaddr(instruction);
        block->end = block->addresses[i] + qemu_plugin_insn_size(instruction);
    }
    block->length = length;
    block->older = newest;
    newest = block;
    qemu_plugin_register_vcpu_tb_exec_cb(tb, run, 0, block);
}

static void report(uint64_t id, void *data) {
    FILE *file = fopen("blocks", "w");
    for (Block *block = newest; block; block = block->older) {
        if (!block->runs) continue;
        fprintf(file, "%" PRIu64 " %" PRIu64, block->runs, block->jumps);
        for (size_t i = 0; i < block->length; i++) fprintf(file, " %" PRIu64, block->addresses[i]);
        fputc('\n', file);
    }
    fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    if (argc != 1 || strncmp(argv[0], "switch=", 7)) return 1;
    switch_address = strtoull(argv[0] + 7, NULL, 0);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    qemu_plugin_register_atexit_cb(id, report, NULL);
    return 0;
}
