"""vLLM for GPUs under NVIDIA confidential computing."""

__version__ = "0.1.0"
