"""PennyLane's circuits as quantum layers."""
