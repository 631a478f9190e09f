"""Collectors that write state rows flat out, in processes of their own and without torch."""

import contextlib
import signal
import subprocess
import sys
import time

import rbclient
from workloads import STATE


@contextlib.contextmanager
def collectors(address, count):
    """Gives a context manager, in which the first so many of them run."""
    command = [sys.executable, __file__, address]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
            process.send_signal(signal.SIGSTOP)
            processes.append(process)

        @contextlib.contextmanager
        def running(count):
            for process in processes[:count]:
                process.send_signal(signal.SIGCONT)
            time.sleep(0.01)
            yield
            for process in processes[:count]:
                process.send_signal(signal.SIGSTOP)

        yield running


if __name__ == "__main__":
    rb, rows = rbclient.connect(sys.argv[1], output="numpy"), STATE.rows(64)
    for _ in range(0, rb.capacity, 64):  # Once round, so that its pages are mapped.
        rb.extend(rows)
    print(flush=True)
    while True:
        rb.extend(rows)
