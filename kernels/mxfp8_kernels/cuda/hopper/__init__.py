"""Our own CUDA kernels for Hopper."""
