"""Rules: each reads a host's history and yields faults."""
