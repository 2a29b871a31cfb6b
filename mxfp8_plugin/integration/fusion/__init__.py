"""Fuses activation quantizers into the adjacent norms and activations."""
