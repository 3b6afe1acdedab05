"""Adapters that speak ElasticDL: its messages, service, checkpoints and `Parameters`."""
