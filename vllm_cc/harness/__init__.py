"""Starts and loads real servers. `vllm-cc verify`, the benchmarks and the tests share it."""
