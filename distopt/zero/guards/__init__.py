"""Defences against loops that would go wrong on shards. The algorithm doesn't depend on them."""
