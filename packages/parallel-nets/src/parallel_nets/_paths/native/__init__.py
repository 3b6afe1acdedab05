"""Turns a model's own code into programs for the native kernel, once, and runs those."""
