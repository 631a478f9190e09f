"""The process that `rbserver.start` runs. It serves until its standard input closes."""

import json
import sys

from rbserver.errors import ReplayError
from rbserver.service import handover, server


def _report(**news: object) -> None:
    print(json.dumps(news), flush=True)


def _ready(ports: server.Ports) -> None:
    _report(tcp=ports.tcp and str(ports.tcp))


if __name__ == "__main__":
    try:
        server.serve(handover.decode(sys.stdin.buffer.readline()), _ready, sys.stdin.fileno())
    except ReplayError as error:
        _report(type=type(error).__name__, message=str(error))
        sys.exit(1)
