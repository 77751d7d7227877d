"""Identities: their keys, tokens and NATS users, and a folder of secrets for each."""
