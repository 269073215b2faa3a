#include <curail_sim.h>

CURAIL_SIM_KERNEL(scale, launch) {
    float factor = CURAIL_SIM_ARGUMENT(launch, 0, float);
    uint32_t *value = CURAIL_SIM_ARGUMENT(launch, 1, uint32_t *);
    launch->sleep(1000);
    *value = (uint32_t)(factor * (float)*value);
    return 0;
}
