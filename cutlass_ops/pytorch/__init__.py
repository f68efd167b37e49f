"""The layers' forward and backward passes as PyTorch's custom operators, with their autograd formulas."""
