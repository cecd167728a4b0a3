// A libnvidia-ml.so.1 that reports confidential computing as on. The real one answers the rest.
#include <dlfcn.h>

#define EXPORT __attribute__((visibility("default")))

enum { SUCCESS = 0, NOT_SUPPORTED = 3, FUNCTION_NOT_FOUND = 13 };
enum { ENVIRONMENT_PRODUCTION = 2 };

typedef struct {
    unsigned environment, cc_feature, dev_tools_mode;
} State;

// The second version adds a field after these.
typedef struct {
    unsigned version;
    State state;
    unsigned multi_gpu_mode;
} Settings;

static const State confidential = {.environment = ENVIRONMENT_PRODUCTION, .cc_feature = 1};

// The real call goes first, so that misuse, such as a call before nvmlInit, fails as it should.
static int ask_real(const char *name, void *answer) {
    int (*real)(void *) = dlsym(dlopen(REAL_LIBRARY, RTLD_LAZY), name);
    int result = real ? real(answer) : FUNCTION_NOT_FOUND;
    return result == NOT_SUPPORTED && answer ? SUCCESS : result;
}

static int report_settings(const char *name, Settings *settings) {
    int result = ask_real(name, settings);
    if (result == SUCCESS) *settings = (Settings){settings->version, confidential, 0};
    return result;
}

EXPORT int nvmlSystemGetConfComputeSettings(Settings *settings) {
    return report_settings(__func__, settings);
}

EXPORT int nvmlSystemGetConfComputeSettings_v2(Settings *settings) {
    return report_settings(__func__, settings);
}

EXPORT int nvmlSystemGetConfComputeState(State *state) {
    int result = ask_real(__func__, state);
    if (result == SUCCESS) *state = confidential;
    return result;
}

EXPORT int nvmlSystemGetConfComputeGpusReadyState(unsigned *ready) {
    int result = ask_real(__func__, ready);
    if (result == SUCCESS) *ready = 1;
    return result;
}
