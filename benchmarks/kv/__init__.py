"""The parts of benchmark_kv."""
