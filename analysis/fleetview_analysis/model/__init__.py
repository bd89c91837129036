"""The types that rules read and produce."""
