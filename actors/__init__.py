"""Internal. Who acts: the runtime, router, synthesizer, watchdog and agent."""
