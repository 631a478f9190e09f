"""Run a server, two collectors and a learner until CartPole is solved, then clean up.

Options other than --seed go to the learner.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent


@contextlib.contextmanager
def running(*arguments):
    """Run Python with these arguments; on leaving, stop it and whatever it has started."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=0)
    args, learner_options = parser.parse_known_args()
    name = f"cartpole-{os.getpid()}"  # So that two demos can run at once.
    config = EXAMPLES.parent / "configs" / "cartpole.toml"
    started = time.monotonic()

    with contextlib.ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(running(*arguments))

        server = start("-m", "rbserver", "serve", config, "--name", name)
        collectors = [
            start(EXAMPLES / "collector.py", name, "--seed", 2 * args.seed + number)
            for number in range(2)
        ]
        learner = start(EXAMPLES / "learner.py", name, "--seed", args.seed, *learner_options)
        while learner.poll() is None:
            if server.poll() is not None or all(collector.poll() for collector in collectors):
                return "The server or the collectors ended early; see their errors above."
            time.sleep(0.2)
        if learner.returncode == 0:
            for collector in collectors:
                collector.wait(30)  # They end by themselves, on Finished.

    print(f"Stopped everything after {time.monotonic() - started:.0f} s.")
    return learner.returncode


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
