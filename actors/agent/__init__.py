"""The agent: one journal per assignment, holding its model and tool loop."""
