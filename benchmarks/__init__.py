"""Benchmarks. Each writes one file in results/."""
