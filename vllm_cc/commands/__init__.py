"""One module for each subcommand of vllm-cc."""
