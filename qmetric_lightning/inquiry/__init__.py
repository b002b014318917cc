"""Scores a run's predictions and, if it failed, finds out where by measurement and by trial."""
