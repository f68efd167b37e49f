"""The layers as `jit` functions, and as PyTorch's custom operators with their autograd formulas."""
