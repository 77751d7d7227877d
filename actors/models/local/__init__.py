"""Runs a model on this machine, in a helper process that speaks Chat Completions."""
