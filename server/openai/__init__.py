"""The OpenAI protocol. Internal."""
