"""One MPI rank. It takes the cases as JSON, and rank 0 prints their times."""

import json
import sys
from functools import partial

import numpy as np
from clock import time_together
from mpi4py import MPI


def measure(collective: str, count: int) -> float:
    world = MPI.COMM_WORLD
    whole = np.ones(count, np.float32)
    part = np.ones(count // world.size, np.float32)
    call, result, expected = {
        "reduce-scatter": (partial(world.Reduce_scatter_block, whole, part), part, world.size),
        "all-gather": (partial(world.Allgather, 2 * part, whole), whole, 2),
        "all-reduce": (partial(world.Allreduce, MPI.IN_PLACE, whole), whole, world.size),
    }[collective]
    call()
    assert (result == expected).all()
    return time_together({"": call}, partial(world.allreduce, op=MPI.MAX))[""]


if __name__ == "__main__":
    times = [measure(*case) for case in json.loads(sys.argv[1])]
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(times))
