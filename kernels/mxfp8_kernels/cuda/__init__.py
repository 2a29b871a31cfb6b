"""CUDA kernels, which nvcc builds on first use and ctypes calls through a C ABI."""
