"""The families of kernels. Each says which configs it has for a problem, objects to some, prices and launches them."""
