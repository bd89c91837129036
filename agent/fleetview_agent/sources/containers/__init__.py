"""Whether containers can open their GPUs."""
