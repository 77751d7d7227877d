"""The requests of an agent with `a2a`. The SDK is imported only when one is opened."""
