"""Internal. What can be read from journals: timeline, spans and verification."""
