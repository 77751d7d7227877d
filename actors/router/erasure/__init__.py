"""Removes tasks from the store, on request and for `retention`. eraser.py has the model."""
