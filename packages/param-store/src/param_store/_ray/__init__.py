"""Shards as Ray actors. Importing these modules does not import Ray."""
