"""Our CUDA kernels for Hopper, which nvcc builds on first use."""
