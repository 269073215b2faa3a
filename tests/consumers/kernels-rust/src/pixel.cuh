__device__ inline float clipped(float value) { return fminf(value, 1.0f); }
