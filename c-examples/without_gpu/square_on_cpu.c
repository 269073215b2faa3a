/* The CPU version of the kernel in square.ptx, for the simulator. See program.c. */
#include <curail_sim.h>

CURAIL_SIM_KERNEL(square, launch) {
    const uint32_t *in = CURAIL_SIM_ARGUMENT(launch, 0, const uint32_t *);
    uint32_t *out = CURAIL_SIM_ARGUMENT(launch, 1, uint32_t *);
    uint32_t n = CURAIL_SIM_ARGUMENT(launch, 2, uint32_t);

    /* Keeping to the launch's shape lets the test catch a grid that is too small. */
    uint64_t threads = (uint64_t)launch->grid[0] * launch->block[0];
    for (uint32_t i = 0; i < n && i < threads; i++) out[i] = in[i] * in[i];
    return 0;
}
