"""A2A 1.0, the protocol between agents: an exposed flow is a skill, and a context is a session.

The SDK supplies the protocol's types, validation and errors. Its dispatchers are not used: they
read bodies and write streams past the gateway's limits, and make every number a double.
"""
