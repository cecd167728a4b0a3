"""The parts of benchmark_series."""
