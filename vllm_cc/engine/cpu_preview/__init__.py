"""Runs vLLM's CUDA wheel on a CPU, with its real GPU model runner. Slow, and only when asked."""
