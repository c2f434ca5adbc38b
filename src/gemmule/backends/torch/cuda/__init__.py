"""What only CUDA has: kernels in Triton, and graphs."""

OPTIONS = {"enable_fp_fusion": True}  # of every launch. Triton 3.9 warns that it will stop being the default
