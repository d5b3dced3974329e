"""A server under long abuse, and under very many streams."""
