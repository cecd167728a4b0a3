"""Moves KV blocks between the GPU's cache and a pool in the guest's memory.

    pool <-> pinned slot <-bridge-> slot on the GPU <-> the cache's pages

A block is a small page in every layer. It crosses packed, with many others, as one slice.
"""
