"""A layer as it would run on a device: translated, with channels, and sampled."""
