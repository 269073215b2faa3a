// Kernels whose machine code `cubin.rs` reads.
__constant__ float gain, weights[8000];
__constant__ double offset;
__device__ int counter;
__managed__ int shared_with_cpu;

extern "C" {
__global__ void plain(int *all) { all[0] = all[1] + __ldg(all + 2) + __ldca(all + 3) + counter + shared_with_cpu; }
__global__ void constants(float *all, double *wide) {
    all[0] = all[1] * gain + weights[7000];
    wide[0] *= offset;
    asm volatile("bar.sync 3;");
}
__global__ void indexed(float *all) { all[0] = weights[threadIdx.x]; }
__global__ void counts(int *all, float *sums) { atomicAdd(all, 1), atomicAdd(sums, 1), atomicExch(all + 1, 1); }
__global__ void takes_a_ticket(int *all) { all[1] = atomicAdd(all + threadIdx.x, 1); }
__global__ void takes_a_sum(float *all) { all[1] = atomicAdd(all, 1); }
__global__ void swaps(int *all) { all[1] = atomicCAS(all, 0, 1); }
__global__ void loads_a_flag(const volatile int *flag, int *out) { *out = *flag; }
__global__ void releases(int *flag) { asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(flag)); }
#if __CUDA_ARCH__ >= 900
__global__ void loads_in_bulk(void *in, int tile) {
    asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%1], [%0], 16, [%1];"
                 ::"l"(in), "r"(tile));
}
__global__ void stores_in_bulk(void *out, int tile) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;" ::"l"(out), "r"(tile));
}
__global__ void adds_in_bulk(void *out, int tile) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 16;" ::"l"(out), "r"(tile));
}
__global__ void loads_a_tile(void *map, int tile) {
    asm volatile("cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes [%1], [%0, {0}], [%1];"
                 ::"l"(map), "r"(tile));
}
__global__ void stores_a_tile(void *map, int tile) {
    asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];" ::"l"(map), "r"(tile));
}
__global__ void adds_a_tile(void *map, int tile) {
    asm volatile("cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.bulk_group [%0, {0}], [%1];"
                 ::"l"(map), "r"(tile));
}
#endif
}
