"""The routes under `/v1`: tasks, approvals and OpenAI's chat."""
