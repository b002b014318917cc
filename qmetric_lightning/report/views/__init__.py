"""What the terminal, the pages and the figures share."""
