"""The process that `rbserver.start` runs. It serves until its standard input closes."""

import json
import os
import sys

from rbserver import log
from rbserver.errors import ReplayError
from rbserver.service import handover, server


def main(reports: str) -> int:
    """`reports` is a descriptor of its own, since anything may print as Python starts."""

    def report(**news: object) -> None:
        os.write(int(reports), json.dumps(news).encode() + b"\n")

    def ready(ports: server.Ports) -> None:
        report(tcp=ports.tcp and str(ports.tcp))

    log.to_standard_error(routine=False)
    try:
        server.serve(handover.decode(sys.stdin.buffer.readline()), ready, sys.stdin.fileno())
    except ReplayError as error:
        report(type=type(error).__name__, message=str(error))
        return 1
    return 0
