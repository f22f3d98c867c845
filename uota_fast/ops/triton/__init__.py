"""Tensor-core kernels for the strips of large problems."""
