"""Finds the settings that a team's schema accepts and nothing then uses."""

from callboard._teamfile.ignored.collect import ignored_settings, log_ignored, unused_entries

__all__ = ["ignored_settings", "log_ignored", "unused_entries"]
