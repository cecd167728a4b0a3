// An NVML that reports confidential computing as off.
#include <string.h>

static int users;

int nvmlInitWithFlags(void) { return users++, 0; }
int nvmlShutdown(void) { return users--, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, 0; }

static int zeros(unsigned *answer, int count) {
    memset(answer, 0, count * sizeof *answer);
    return users ? 0 : 1;
}

int nvmlSystemGetConfComputeState(unsigned *state) { return zeros(state, 3); }
int nvmlSystemGetConfComputeSettings(unsigned *settings) { return zeros(settings + 1, 4); }
int nvmlSystemGetConfComputeGpusReadyState(unsigned *ready) { return zeros(ready, 1); }
