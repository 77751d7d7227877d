"""The adapter for OpenAI's Chat Completions protocol."""
