"""The bridge between host and GPU: how to measure, emulate and cross it."""
