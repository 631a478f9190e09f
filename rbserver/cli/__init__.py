"""The `rbserver` command."""
