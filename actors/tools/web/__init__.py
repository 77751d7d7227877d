"""The built-in tools that reach the web."""
