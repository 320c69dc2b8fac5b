"""Ranks, devices and collectives. ``Communicator`` is what the other folders use."""
