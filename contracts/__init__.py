"""Internal. What is said and stored: messages, entries, signatures and the team file."""
