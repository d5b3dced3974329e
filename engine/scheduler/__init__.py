"""Deciding what each step computes, and who has which device page. No torch, no I/O. Internal."""
