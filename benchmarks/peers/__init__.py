"""One module for each system. Each runs in an environment of its own."""
