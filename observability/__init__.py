"""Internal. What is derived from journals: timelines, traces, metrics, logs and verification."""
