"""Our fixes as diffs to vLLM's tree. `python -m patches.tool` works with them."""
