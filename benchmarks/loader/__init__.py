"""The parts of benchmark_loader."""
