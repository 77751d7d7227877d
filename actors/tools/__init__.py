"""What agents can call: Python functions and the built-in tools."""
