"""The one-off answers of `check`, `doctor` and `compat`."""
