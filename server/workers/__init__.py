"""Several HTTP workers on one port, for `--api-server-count`."""
