"""The OpenAI protocol, over the public API."""
