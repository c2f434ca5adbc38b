"""The CPU backend: kernels generated through LLVM for the CPU at hand, walked natively by a pool of threads."""
