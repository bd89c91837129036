"""Access to the host: its files, its processes and its clock."""
