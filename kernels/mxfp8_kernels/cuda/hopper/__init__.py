"""Kernels for Hopper (SM90): dense and grouped GEMMs, row quantization and MoE routing."""
