/* A libnvidia-ml.so.1 for a machine that is described by macros. An undefined status macro
 * leaves its function out, as an older driver would. */
#ifndef FEATURE
#define FEATURE 0
#endif
#ifndef DEVTOOLS
#define DEVTOOLS 0
#endif
#ifndef MULTI_GPU
#define MULTI_GPU 0
#endif

#ifdef INIT
int nvmlInitWithFlags(unsigned flags) { return INIT; }
#endif

#ifdef SHUTDOWN
int nvmlShutdown(void) { return SHUTDOWN; }
#endif

#ifdef SETTINGS
struct settings { unsigned version, environment, feature, devtools, multi_gpu; };
int nvmlSystemGetConfComputeSettings(struct settings *out) {
  if (out->version != (sizeof *out | 1u << 24)) return 25;
  if (SETTINGS == 0) *out = (struct settings){out->version, 2, FEATURE, DEVTOOLS, MULTI_GPU};
  return SETTINGS;
}
#endif

#ifdef STATE
struct state { unsigned environment, feature, devtools; };
int nvmlSystemGetConfComputeState(struct state *out) {
  if (STATE == 0) *out = (struct state){2, FEATURE, DEVTOOLS};
  return STATE;
}
#endif
