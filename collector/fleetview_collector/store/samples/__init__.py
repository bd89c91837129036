"""Readings: the recent ones in DuckDB, and the older ones in Parquet files."""
