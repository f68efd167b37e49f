"""Loads kernels and launches them. Nothing else in the package calls the driver."""
