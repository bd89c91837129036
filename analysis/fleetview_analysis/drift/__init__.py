"""Configuration drift: against peers, a declared baseline, and the host's own past."""
