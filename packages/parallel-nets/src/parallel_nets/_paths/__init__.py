"""Runs a call: as a native program, as a chain, as one batched `forward`, or in a loop."""
