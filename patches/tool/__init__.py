"""Applies the series, keeps it as a git fork, and checks it against another vLLM."""
