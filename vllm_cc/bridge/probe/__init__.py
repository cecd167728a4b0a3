"""Measures the bridge of whatever GPU is here, as section 4 of arXiv 2606.23969 does."""
