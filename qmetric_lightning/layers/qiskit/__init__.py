"""Qiskit Machine Learning's networks as quantum layers."""
