"""Grouped GEMMs for Hopper and Blackwell, which nvcc builds from CUTLASS on first use."""
