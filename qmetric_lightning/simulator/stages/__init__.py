"""Simulation with torch operations, on a CPU or a GPU."""
