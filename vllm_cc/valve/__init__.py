"""What the network can see. Independent of the GPU side."""
