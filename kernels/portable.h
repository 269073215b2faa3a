/* Lets one source compile as CUDA for the GPU and as C for the simulator.
 *
 * To add a kernel, write `KERNEL name(parameters) { ... }` at the start of a line in any .cu file
 * of this folder, and run `kernels/build-ptx`. The simulator's build finds it there. The simulator
 * runs it as a single thread, so it must be correct for any launch shape. */
#ifndef CURAIL_KERNELS_PORTABLE_H
#define CURAIL_KERNELS_PORTABLE_H

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

/* Marks in a kernel's body that only the simulator's build reads. */

/* The kernel's duration on the virtual clock, as an expression of its parameters. */
#define TAKES(nanoseconds) (void)0
/* The kernel reads addresses from memory, so it can reach more than its parameters show. */
#define FOLLOWS_POINTERS (void)0

#define FOR_EACH(i, count) for (u64 i = thread_index(); i < (count); i += thread_count())

#ifdef __CUDA__

#include <__clang_cuda_builtin_vars.h>

#define KERNEL extern "C" __attribute__((global)) void
#define HELPER static inline __attribute__((device, always_inline))

HELPER u64 thread_index(void) {
    u64 block = ((u64)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    u32 thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    return block * (blockDim.x * blockDim.y * blockDim.z) + thread;
}

HELPER u64 thread_count(void) {
    return (u64)gridDim.x * gridDim.y * gridDim.z * (blockDim.x * blockDim.y * blockDim.z);
}

HELPER u64 now_ns(void) {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) : : "memory");
    return time;
}

HELPER void wait_ns(u64 ns) {
    for (u64 start = now_ns(); now_ns() - start < ns;) {
    }
}

/* An address that was read from memory, as a pointer. */
HELPER void *follow(u64 address) { return (void *)address; }
HELPER void let_others_run(void) {}
HELPER void publish_writes(void) { __nvvm_membar_sys(); }
HELPER void atomic_increment(u32 *counter) { __nvvm_atom_add_gen_i((int *)counter, 1); }
HELPER void access_illegal_address(void) { *(volatile u32 *)8 = 0; }

/* A kernel names the variables of its module through VARIABLE. */
#define CONSTANT_VARIABLE __attribute__((constant))
#define DEVICE_VARIABLE __attribute__((device))
#define VARIABLE(name) name

/* These reach the texels of textures and surfaces, which must each be one u32. */
HELPER u32 fetch_1d(u64 texture, u32 x) {
    u32 r, g, b, a;
    asm volatile("tex.1d.v4.u32.s32 {%0, %1, %2, %3}, [%4, {%5}];"
                 : "=r"(r), "=r"(g), "=r"(b), "=r"(a)
                 : "l"(texture), "r"(x));
    return r;
}

HELPER u32 fetch_2d(u64 texture, u32 x, u32 y) {
    u32 r, g, b, a;
    asm volatile("tex.2d.v4.u32.f32 {%0, %1, %2, %3}, [%4, {%5, %6}];"
                 : "=r"(r), "=r"(g), "=r"(b), "=r"(a)
                 : "l"(texture), "f"(x + 0.5f), "f"(y + 0.5f));
    return r;
}

HELPER u32 load_2d(u64 surface, u32 x, u32 y) {
    u32 value;
    asm volatile("suld.b.2d.b32.trap {%0}, [%1, {%2, %3}];"
                 : "=r"(value)
                 : "l"(surface), "r"(4 * x), "r"(y));
    return value;
}

HELPER void store_2d(u64 surface, u32 x, u32 y, u32 value) {
    asm volatile("sust.b.2d.b32.trap [%0, {%1, %2}], {%3};"
                 :
                 : "l"(surface), "r"(4 * x), "r"(y), "r"(value));
}

#else

#define KERNEL static void
#define HELPER static inline

/* A test can define both, to play each thread of a larger launch in turn. */
#ifndef THREAD_COUNT
#define THREAD_INDEX 0
#define THREAD_COUNT 1
#endif

u64 curail_sim_private_now(void);
void curail_sim_private_sleep(u64 ns);
void curail_sim_private_trap(u32 code);
void *curail_sim_private_texel(u64 object, int x, int y, int z);
void *curail_sim_private_variable(const char *name);

HELPER u64 thread_index(void) { return THREAD_INDEX; }
HELPER u64 thread_count(void) { return THREAD_COUNT; }
HELPER u64 now_ns(void) { return curail_sim_private_now(); }

HELPER void wait_ns(u64 ns) {
    if (ns > 0) curail_sim_private_sleep(ns);
}

/* A simulated device may know registered memory by its host address with bit 55 set. */
HELPER void *follow(u64 address) { return (void *)(address & ~(1ull << 55)); }
HELPER void let_others_run(void) { curail_sim_private_sleep(0); }
HELPER void publish_writes(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
HELPER void atomic_increment(u32 *counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
HELPER void access_illegal_address(void) { curail_sim_private_trap(700); }

#define CONSTANT_VARIABLE static __attribute__((unused))
#define DEVICE_VARIABLE static __attribute__((unused))
#define VARIABLE(name) (*(__typeof__(&name))curail_sim_private_variable(#name))

HELPER u32 *texel(u64 object, u32 x, u32 y) {
    u32 *found = curail_sim_private_texel(object, (int)x, (int)y, 0);
    if (!found) access_illegal_address();
    return found;
}

HELPER u32 fetch_1d(u64 texture, u32 x) { return *texel(texture, x, 0); }
HELPER u32 fetch_2d(u64 texture, u32 x, u32 y) { return *texel(texture, x, y); }
HELPER u32 load_2d(u64 surface, u32 x, u32 y) { return *texel(surface, x, y); }
HELPER void store_2d(u64 surface, u32 x, u32 y, u32 value) { *texel(surface, x, y) = value; }

#endif
#endif
