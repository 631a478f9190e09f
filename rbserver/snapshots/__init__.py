"""Snapshots: their format, their folders, and moving rows between them and tables."""
