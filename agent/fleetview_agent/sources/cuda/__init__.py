"""Whether CUDA works."""
