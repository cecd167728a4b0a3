"""The parts of benchmark_pacer: replies to replay, servers, an observer and a classifier."""
