"""`Deployment`: a team with its bus, its keys and its running actors."""
