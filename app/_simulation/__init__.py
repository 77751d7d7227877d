"""A team's real actors in virtual time, under the test kit and replay."""
