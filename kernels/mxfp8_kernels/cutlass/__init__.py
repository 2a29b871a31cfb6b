"""Our grouped GEMM for Hopper, which nvcc builds from CUTLASS's headers on first use."""
