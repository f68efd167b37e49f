"""Times cutlass-ops against cuBLAS and PyTorch: `python -m benchmarks`."""
