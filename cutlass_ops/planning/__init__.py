"""Chooses kernels for a problem and lays out their launches. It touches no compiler and no GPU."""
