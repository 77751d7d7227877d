"""AG-UI, the protocol of chat front ends: a thread is a session, and a message is a task."""
