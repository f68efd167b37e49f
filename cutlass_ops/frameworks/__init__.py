"""Reads the tensors of each array library, and allocates in it. Only this package knows about torch."""
