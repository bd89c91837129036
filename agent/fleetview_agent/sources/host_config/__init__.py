"""The host's configuration: kernel, packages and services."""
