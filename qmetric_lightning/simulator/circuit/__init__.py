"""A circuit as the simulator reads it, before a method is chosen to run it."""
