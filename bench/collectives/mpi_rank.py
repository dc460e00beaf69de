"""One MPI rank, which times MPI in turns with our backend, on the same cores.

Its argument is a folder that holds the cases, and gets their times.
"""

import os
import pickle
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

from bench.collectives.cases import Case, Prepared, assert_agree, prepare
from bench.collectives.clock import time_together


def through_mpi(case: Case, ours: Prepared) -> Prepared:
    world = MPI.COMM_WORLD
    # NumPy's own arrays get huge pages, on which MPI is up to twice as fast as on torch's tensors.
    output, source = ours.outputs[0].numpy().copy(), ours.inputs[0].numpy().copy()
    call = {
        "reduce-scatter": partial(world.Reduce_scatter_block, source, output),
        "all-gather": partial(world.Allgather, source, output),
        "all-reduce": partial(world.Allreduce, MPI.IN_PLACE, output),
    }[case.collective]
    return Prepared(call, [torch.from_numpy(output)], [torch.from_numpy(source)])


def measure(case: Case, group: dist.ProcessGroup) -> dict[str, float]:
    ours, shared = prepare(case, group), prepare(case, group, shared=True)
    theirs = through_mpi(case, ours)
    assert_agree(case, theirs, ours, shared)
    return time_together({"ours": ours.call, "shared": shared.call, "MPI": theirs.call})


def main(folder: Path) -> None:
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("torch_ext", (folder / "store").as_uri(), world_size=size, rank=rank)
    assert dist.group.WORLD
    cases = pickle.loads((folder / "cases").read_bytes())
    times = [measure(case, dist.group.WORLD) for case in cases]
    dist.destroy_process_group()
    if rank == 0:
        (folder / "times").write_bytes(pickle.dumps(times))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
