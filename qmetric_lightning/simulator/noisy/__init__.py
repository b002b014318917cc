"""Circuits with noise channels: exactly, as a density matrix in the Pauli basis, or sampled."""
