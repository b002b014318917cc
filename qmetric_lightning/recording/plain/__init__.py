"""Feeds the recorder from a plain torch loop, which announces nothing before it happens."""
