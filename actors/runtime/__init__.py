"""Runs actors durably, whatever their messages are. Start with turn.py."""
