"""Reads, checks and compiles a team."""

from callboard._teamfile.checks import check, unpriced_models
from callboard._teamfile.editor import json_schema
from callboard._teamfile.graph import mermaid
from callboard._teamfile.loading import define, load
from callboard._teamfile.plans import compile_plans
from callboard._teamfile.rights import permissions

__all__ = [
    "check",
    "compile_plans",
    "define",
    "json_schema",
    "load",
    "mermaid",
    "permissions",
    "unpriced_models",
]
