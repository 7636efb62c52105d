/* The fork hook for QEMU's virt machine, which wakes a hart for each thread. Written by nnopt.
 *
 * It is linked before picolibc's start-up code, which only hart 0 may run. A real board needs a
 * hook of its own: see @prefix@.h.
 */
#include "@prefix@.h"

#ifdef NNOPT_QEMU

#define HARTS @harts@ /* As many as -smp gives QEMU. */
#define SOFTWARE_INTERRUPT ((volatile uint32_t *)0x02000000) /* The CLINT has one for each hart. */
#define FENCE() __asm__ volatile("fence iorw, iorw" : : : "memory")

static struct {
    void (*task)(void *argument, int thread);
    void *argument;
    int threads;
} job;
static volatile int is_busy[HARTS];

/* Nothing below is used by the other harts until hart 0 has cleared it and called on them. */
__attribute__((used, aligned(16))) unsigned char hart_stacks[HARTS - 1][1 << 16];
__attribute__((used)) void hart_main(int hart);

__asm__(".pushsection .text.init.enter, \"ax\"\n"
        ".option push\n.option norelax\n.option arch, +zicsr\n"
        "    csrsi mie, 8\n" /* A software interrupt ends a wfi. It is never taken. */
        "    csrr a0, mhartid\n"
        "    bnez a0, 1f\n"
        "    tail _start\n"
        "1:  wfi\n"
        "    csrr t0, mip\n"
        "    andi t0, t0, 8\n"
        "    beqz t0, 1b\n"
        "    li t0, 1 << 13\n" /* Turn on the FPU, if there is one. */
        "    csrs mstatus, t0\n"
        "    la gp, __global_pointer$\n"
        "    la sp, hart_stacks\n"
        "    slli t0, a0, 16\n"
        "    add sp, sp, t0\n"
        "    tail hart_main\n"
        ".option pop\n.popsection");

/* All harts share QEMU's count of instructions, as they take turns. So that a profile can tell the
 * longest path, this adds up the work that real cores would do beside a longer task. */
uint64_t harts_overlap;
static uint32_t lengths[HARTS];

static uint32_t instructions(void) {
    uint32_t count;
    __asm__ volatile(".option push\n.option arch, +zicsr\ncsrr %0, instret\n.option pop"
                     : "=r"(count));
    return count;
}

static void run_share(int hart) {
    const uint32_t before = instructions();
    for (int thread = hart; thread < job.threads; thread += HARTS) job.task(job.argument, thread);
    lengths[hart] = instructions() - before;
}

/* A sleeping hart runs no instructions, so waiting adds none to a profile. */
static void sleep_until(int hart, int other, int busy) {
    for (;;) {
        SOFTWARE_INTERRUPT[hart] = 0;
        FENCE();
        if (is_busy[other] == busy) break;
        __asm__ volatile("wfi");
    }
    FENCE();
}

static void set_and_wake(int hart, int busy, int sleeper) {
    FENCE();
    is_busy[hart] = busy;
    FENCE();
    SOFTWARE_INTERRUPT[sleeper] = 1;
}

void hart_main(int hart) {
    for (;;) {
        sleep_until(hart, hart, 1);
        run_share(hart);
        set_and_wake(hart, 0, 0);
    }
}

void @prefix@_fork(int threads, void (*task)(void *argument, int thread), void *argument) {
    const int harts = threads < HARTS ? threads : HARTS;
    uint32_t longest = 0;
    job.task = task, job.argument = argument, job.threads = threads;
    for (int hart = 1; hart < harts; hart++) set_and_wake(hart, 1, hart);
    run_share(0);
    for (int hart = 1; hart < harts; hart++) sleep_until(0, hart, 0);
    for (int hart = 0; hart < harts; hart++) {
        harts_overlap += lengths[hart];
        if (lengths[hart] > longest) longest = lengths[hart];
    }
    harts_overlap -= longest;
}

#endif
