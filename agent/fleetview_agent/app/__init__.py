"""The daemon, and the single collection that `check` makes."""
