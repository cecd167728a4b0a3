"""Bulk uploads through several CUDA contexts, each of which has a channel of its own.

deferral: the model's copy_ calls -> batches -> queue -> a lane: read | cross | land
"""
