"""Finding, loading and running models. Internal."""
