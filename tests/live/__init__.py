"""Checks a real endpoint through the public API. See docs/live.md."""
