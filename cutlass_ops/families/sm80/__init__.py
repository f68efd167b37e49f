"""CUTLASS 2.x kernels, for sm_80 and later and for any alignment. Their headers are in sm80/."""
