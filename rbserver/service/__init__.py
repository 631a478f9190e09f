"""The server: its config, its loop, and starting it from Python."""
