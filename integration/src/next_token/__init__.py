"""A byte-level language model on all four packages. Its interface is the `next-token` command."""
