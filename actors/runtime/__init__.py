"""Runs actors: takes messages, stores each turn, sends, performs and acknowledges."""
