"""Checks a real endpoint through the public API. See docs/guides/live.md."""
