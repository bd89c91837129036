"""Rules about a host as a whole."""
