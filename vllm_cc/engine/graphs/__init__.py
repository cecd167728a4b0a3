"""CUDA graphs that cover more of a step than stock's do.

A graph needs the same shapes and addresses at every replay. So `fixing` makes attention plan each
step for its graph's size, and `gdn` builds padded metadata. The layers and kernels stay vLLM's.
Start at `mixed`. `eligibility` says which engines get these graphs.
"""
