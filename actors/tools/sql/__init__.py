"""Read-only queries on SQLite and PostgreSQL."""
