"""Constrained output: the front has grammars compiled, and the core follows them. Internal."""
