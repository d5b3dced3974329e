"""Checks and measures the CUDA path in one command. Needs no download."""
