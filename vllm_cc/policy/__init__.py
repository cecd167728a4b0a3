"""Settings and host in, a plan out. Pure functions, with neither torch nor vLLM."""
