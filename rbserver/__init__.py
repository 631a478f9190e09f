"""The server side of rbserver. It imports no torch; `rbclient` holds the buffer that you use."""

from rbserver.service.launch import Server, start

__all__ = ["Server", "start"]
