"""Kill, stop and resume clients and the server at random, and check the promises after each fault.

cd tests && python -m chaos.rig ring --faults 2000
"""

import argparse
import json
import math
import sys
import tempfile

from chaos.faults import FAILURES, HANG_S, Hang
from chaos.flow import FlowRig, HeapFlowRig
from chaos.keeping import BestRig, ReservoirRig
from chaos.mistakes import OperatorRig
from chaos.ring import FramesRig, HeapRig, RingRig
from chaos.tasks import TasksRig

RIGS = {
    "ring": RingRig,
    "frames": FramesRig,
    "heap": HeapRig,
    "flow": FlowRig,
    "heap-flow": HeapFlowRig,
    "tasks": TasksRig,
    "operator": OperatorRig,
    "best": BestRig,
    "reservoir": ReservoirRig,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rig", choices=RIGS)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write(RIGS[args.rig].CONFIG)
        config.flush()
        rig = RIGS[args.rig](args.seed, config.name)
        try:
            rig.run(args.faults, args.seconds)
        except Hang as hang:
            print(f"Waited {HANG_S} s for {hang}.", file=sys.stderr)
            rig.counts["hangs"] += 1
        finally:
            rig.finish()
    print(json.dumps(rig.counts, indent=1))
    return any(rig.counts[name] for name in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
