"""The router: one journal per task, deciding everything between agents."""
