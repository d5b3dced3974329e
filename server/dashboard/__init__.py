"""The live page at /ui. Internal."""
