"""What only CUDA has: kernels in Triton, and graphs."""
