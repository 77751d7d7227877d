"""What operators ask of a whole team: health, usage, metrics, verification and retention."""
