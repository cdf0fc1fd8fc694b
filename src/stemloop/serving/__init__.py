"""HTTP servers: the OpenAI-compatible API, training sessions and the proxy for agents."""
