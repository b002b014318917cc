"""Simulation with one compiled loop over Pauli rotations, on a CPU."""
