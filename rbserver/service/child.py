"""The process that `rbserver.start` runs. It serves until its standard input closes."""

import json
import sys

from rbserver.errors import ReplayError
from rbserver.service import launch, server


def _report(failure: dict[str, str] | None = None) -> None:
    print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    try:
        server.serve(launch.decode(sys.stdin.buffer.readline()), _report, sys.stdin.fileno())
    except ReplayError as error:
        _report({"type": type(error).__name__, "message": str(error)})
        sys.exit(1)
