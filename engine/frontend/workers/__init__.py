"""Frontends in other processes, for `--api-server-count`.

A worker tokenizes and detokenizes. Its requests go through the primary frontend's tokenizer actor,
so limits, latencies, pauses and crash replay are those of the server as a whole.
"""
