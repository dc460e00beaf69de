"""Shows what was built, then checks and times it. `simulate --help` describes the simulator."""

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str]) -> int:
    if argv and argv[0] == "simulate":
        from torch_ext.distributed.simulator.command import main as simulate

        return simulate(argv[1:])
    usage = "%(prog)s [simulate ...]"
    argparse.ArgumentParser("python -m torch_ext", usage, description=__doc__).parse_args(argv)

    from torch_ext._demo import run

    return run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
