"""Turns the results into Markdown and a chart."""
