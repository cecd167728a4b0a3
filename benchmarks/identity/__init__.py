"""Replays one scripted workload on different engines, to compare their tokens."""
