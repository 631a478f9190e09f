"""Taking turns, so that a busy machine slows the contenders alike."""

import statistics
import time


def medians(calls, turns=15, turn_s=0.1):
    """The microseconds of each call in its median turn."""

    def turn(call):
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < turn_s:
            call()
            count += 1
        return elapsed / count * 1e6

    rounds = [[turn(call) for call in calls] for _ in range(turns + 1)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
