"""Questions that are answered by training copies of the user's module."""
