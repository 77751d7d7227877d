"""MCP: each exposed flow is a tool, and a call of it is a task."""
