"""Reads, checks and compiles a team."""
