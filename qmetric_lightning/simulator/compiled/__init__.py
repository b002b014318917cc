"""What the methods that run in machine code share: from tensors to angles, and back."""
