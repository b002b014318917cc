"""A circuit's fidelity under noise."""
