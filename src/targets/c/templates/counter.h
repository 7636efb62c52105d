/* The counter that a profile reads. Written by nnopt.
 *
 * counter_start() starts it and gives the name of what it counts, or NULL if it does not advance.
 * Subtract two readings of counter_read() as counter_t, which wraps as the hardware does.
 *
 * Define NNOPT_QEMU under QEMU, which has no cycles to count. Leave it undefined on a board.
 * To use a timer of your own, define NNOPT_COUNTER() to read it and NNOPT_COUNTER_UNIT to name it.
 */
#ifndef NNOPT_COUNTER_H
#define NNOPT_COUNTER_H

#include <stddef.h>
#include <stdint.h>

#define SYSTICK ((volatile uint32_t *)0xE000E010) /* On Cortex-M: control, reload, current value. */

#if defined(NNOPT_COUNTER)

#ifndef NNOPT_COUNTER_UNIT
#define NNOPT_COUNTER_UNIT "ticks"
#endif
typedef uint32_t counter_t;
static void counter_enable(void) {}
static counter_t counter_read(void) { return (counter_t)(NNOPT_COUNTER()); }

#elif defined(__riscv) && __riscv_xlen == 32

#define WITH_CSRS(code) ".option push\n.option arch, +zicsr\n" code "\n.option pop"
#ifdef NNOPT_QEMU
#define COUNTER_REGISTER "instret"
#define COUNTER_LOOP(trips) __asm__ volatile("1: addi %0, %0, -1\nbnez %0, 1b" : "+r"(trips))
#else
#define COUNTER_REGISTER "mcycle"
#define NNOPT_COUNTER_UNIT "cycles"
#endif
typedef uint64_t counter_t;

static void counter_enable(void) {
#ifndef NNOPT_NO_MCOUNTINHIBIT /* Cores from before version 1.11 of the specification lack it. */
    __asm__ volatile(WITH_CSRS("csrci 0x320, 5")); /* Let mcycle and minstret count. */
#endif
}

static counter_t counter_read(void) {
    uint32_t high, low, again;
    do {
        __asm__ volatile(WITH_CSRS("csrr %0, " COUNTER_REGISTER "h\n"
                                   "csrr %1, " COUNTER_REGISTER "\n"
                                   "csrr %2, " COUNTER_REGISTER "h")
                         : "=r"(high), "=r"(low), "=r"(again));
    } while (high != again);
    return (counter_t)high << 32 | low;
}

#elif defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M' && defined(NNOPT_QEMU)

/* QEMU has no DWT, so SysTick counts. With -icount shift=0 an instruction takes 1 ns. */
#define COUNTER_LOOP(trips) \
    __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(trips) : : "cc")
typedef uint64_t counter_t;
static volatile uint32_t counter_wraps;
static uint32_t counter_step; /* The instructions in 256 ticks. */

void arm_systick_isr(void);
void arm_systick_isr(void) { counter_wraps++; }

static counter_t counter_read(void) {
    uint32_t wraps, left;
    do {
        wraps = counter_wraps;
        left = SYSTICK[2];
    } while (wraps != counter_wraps);
    return (((counter_t)wraps << 24) + (-left & 0xFFFFFF)) * counter_step >> 8;
}

/* Each machine has its own clock, of a whole number of MHz. A loop of 0.2 ms measures it. */
static void counter_enable(void) {
    uint32_t trips = 100000, megahertz;
    counter_t before;
    SYSTICK[1] = 0xFFFFFF;
    SYSTICK[2] = 0;
    SYSTICK[0] = 7; /* Run on the processor's clock, and interrupt on reaching zero. */
    counter_step = 256;
    before = counter_read();
    COUNTER_LOOP(trips);
    megahertz = ((uint32_t)(counter_read() - before) + 100) / 200;
    if (megahertz) counter_step = (256000 + megahertz / 2) / megahertz;
}

#elif defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M' && __ARM_ARCH_ISA_THUMB == 1

/* Armv6-M and Armv8-M Baseline have no cycle counter. This takes SysTick over, with its interrupt
 * off, and so a layer must take fewer than 2^24 cycles. */
#define NNOPT_COUNTER_UNIT "cycles"
typedef uint32_t counter_t;

static void counter_enable(void) {
    SYSTICK[1] = 0xFFFFFF;
    SYSTICK[2] = 0;
    SYSTICK[0] = 5; /* Run on the processor's clock. */
}

static counter_t counter_read(void) {
    static counter_t count;
    return count += (-SYSTICK[2] - count) & 0xFFFFFF;
}

#elif defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'

#define NNOPT_COUNTER_UNIT "cycles"
typedef uint32_t counter_t;

static void counter_enable(void) {
    *(volatile uint32_t *)0xE000EDFC |= 1u << 24; /* DEMCR.TRCENA powers the DWT. */
    *(volatile uint32_t *)0xE0001FB0 = 0xC5ACCE55; /* A Cortex-M7 may have locked it. */
    *(volatile uint32_t *)0xE0001000 |= 1u;       /* DWT_CTRL.CYCCNTENA */
}

static counter_t counter_read(void) { return *(volatile uint32_t *)0xE0001004; /* CYCCNT */ }

#else

#include <time.h>
#ifdef NNOPT_QEMU
#define NNOPT_COUNTER_UNIT "ns of emulation"
#else
#define NNOPT_COUNTER_UNIT "nanoseconds"
#endif
typedef uint64_t counter_t;
static void counter_enable(void) {}

static counter_t counter_read(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (counter_t)now.tv_sec * 1000000000 + (counter_t)now.tv_nsec;
}

#endif

static const char *counter_start(void) {
    counter_t before, passed;
    counter_enable();
    before = counter_read();
#ifdef COUNTER_LOOP
    {
        /* Without -icount shift=0, QEMU counts the host's time. A loop of known length tells. */
        uint32_t trips = 100000;
        COUNTER_LOOP(trips);
        passed = counter_read() - before;
        return !passed ? NULL : passed > 199900 && passed < 200300 ? "instructions" : "host ticks";
    }
#else
    {
        volatile uint32_t trips = 0;
        do {
            trips = trips + 1;
            passed = counter_read() - before;
        } while (!passed && trips < 1000000);
        return passed ? NNOPT_COUNTER_UNIT : NULL;
    }
#endif
}

#endif
