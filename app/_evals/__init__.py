"""Runs cases on a team, and measures how well it does."""
