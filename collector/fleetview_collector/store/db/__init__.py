"""The database file: its tables, migrations and backups."""
