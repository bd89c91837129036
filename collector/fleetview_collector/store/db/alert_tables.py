"""The tables that alerts keep. A destination is stored by name alone, because its URL is a secret."""

TABLES: dict[str, dict[str, str]] = {
    "alert_outbox": {"destination": "VARCHAR", "id": "VARCHAR", "position": "BIGINT", "message": "VARCHAR"},
    "alert_memory": {"destination": "VARCHAR", "memory": "VARCHAR"},
}
