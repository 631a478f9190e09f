"""Addresses, and the messages that pass between clients and a server."""
