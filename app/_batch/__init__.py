"""One task for each row of a file."""
