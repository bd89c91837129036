"""Notification channels. Each module is a `kind` in the settings, and has `create(url, settings) -> Sender`."""
