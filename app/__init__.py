"""Teams of LLM agents as isolated, event-sourced actors on a message bus."""
