"""Builds kernels with NVRTC and the host compiler, and keeps them on disk."""
