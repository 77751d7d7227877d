"""What agents can call: Python functions, MCP servers and the built-in tools.

A built-in is a `ToolKind` (`base.py`) declared beside its code, and listed in `builtin.py`.
"""
