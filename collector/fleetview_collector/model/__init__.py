"""The types that the collector's parts exchange."""
