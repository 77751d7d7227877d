"""Calls to models, through the openai SDK."""
