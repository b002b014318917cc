"""What is measured on a quantum layer: one file each."""
