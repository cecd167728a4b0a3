"""What the start-up proofs of our graphs share."""
