// The other file of linked_main.cu. Each has a function `own`.
__device__ int factor = 1;
static __device__ __noinline__ int own(int n) { return n + 100; }

__device__ int scaled(int n) { return factor * own(n); }
