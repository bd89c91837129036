"""Root-cause rules for a failed attempt to use CUDA."""
