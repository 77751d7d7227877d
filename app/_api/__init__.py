"""The Python API: thin, typed wrappers over `TaskService` and `Deployment`."""
