"""Small helpers that know nothing about GPUs."""
