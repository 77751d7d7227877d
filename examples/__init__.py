"""The teams that `callboard init` writes. This folder installs as `callboard._examples`."""
