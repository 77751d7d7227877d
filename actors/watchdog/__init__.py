"""The watchdog: alarms, silent agents and breakers."""
