"""Rules about one GPU."""
