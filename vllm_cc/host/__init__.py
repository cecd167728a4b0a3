"""What machine is this? Imports neither torch nor vLLM."""
