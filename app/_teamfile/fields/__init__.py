"""Finds the fields that a team reads and that its outputs and arguments do not have.

`forms` says what is known of a value before it exists, and `schemas` reads that from a type or a
JSON Schema. `flows` follows values through a team's steps, and `reading` through one expression.
Whatever is not known for certain counts as having every field, so doubt never gives a warning.
"""

from callboard._teamfile.fields.flows import unknown_fields

__all__ = ["unknown_fields"]
