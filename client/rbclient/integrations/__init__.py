"""Adapters for other libraries. Each needs its own extra, and none is imported with rbclient."""
