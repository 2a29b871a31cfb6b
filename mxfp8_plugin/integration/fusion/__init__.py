"""Fuses activation quantizers into the norms and GEMMs before them."""
