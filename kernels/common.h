/* What the kernels of this folder share. clang compiles them without a CUDA toolkit, so this stands in
 * for its headers. After a change, run `kernels/build-ptx`. */
#ifndef CURAIL_KERNELS_COMMON_H
#define CURAIL_KERNELS_COMMON_H

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define FOR_EACH(i, count) for (u64 i = thread_index(); i < (count); i += thread_count())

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

HELPER void publish_writes(void) { __nvvm_membar_sys(); }
HELPER void atomic_increment(u32 *counter) { __nvvm_atom_add_gen_i((int *)counter, 1); }
HELPER void access_illegal_address(void) { *(volatile u32 *)8 = 0; }

#define CONSTANT_VARIABLE __attribute__((constant))
#define DEVICE_VARIABLE __attribute__((device))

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

#endif
