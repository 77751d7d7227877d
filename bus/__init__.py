"""Internal. How bytes travel and are kept: one interface over SQLite and NATS JetStream."""
