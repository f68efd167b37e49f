"""The `torch.compile` backend. It runs Inductor, after our kernels have taken the products with their epilogues."""
