"""Internal. The data that is sent and stored: messages, entries, signatures and the team file."""
