"""Ranks that step by themselves, and average their weights now and then."""
