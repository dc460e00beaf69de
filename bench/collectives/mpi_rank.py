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

from bench.collectives.cases import EXCHANGES, Case, Prepared, assert_agree, prepare
from bench.collectives.clock import time_together
from bench.harness import Call


def through_mpi(case: Case, ours: Prepared) -> Prepared:
    world = MPI.COMM_WORLD
    # NumPy's own arrays get huge pages, on which MPI is up to twice as fast as on torch's tensors.
    output, source = ours.outputs[0].numpy().copy(), ours.inputs[0].numpy().copy()

    def round_trip() -> None:
        if world.rank == 0:
            world.Send(source, 1)
            world.Recv(output, 1)
        else:
            world.Recv(output, 0)
            world.Send(output, 0)

    calls: dict[str, Call] = {
        "send and receive": round_trip,
        "all-to-all": partial(world.Alltoall, source, output),
        "gather": partial(world.Gather, source, output),
        "scatter": partial(world.Scatter, source, output),
        "reduce-scatter": partial(world.Reduce_scatter_block, source, output),
        "all-gather": partial(world.Allgather, source, output),
        "all-reduce": partial(world.Allreduce, MPI.IN_PLACE, output),
    }
    return Prepared(calls[case.collective], [torch.from_numpy(output)], [torch.from_numpy(source)])


def measure(case: Case, group: dist.ProcessGroup) -> dict[str, float]:
    ours = prepare(case, group)
    prepared = {"ours": ours, "MPI": through_mpi(case, ours)}
    if case.collective not in EXCHANGES:
        prepared["shared"] = prepare(case, group, shared=True)
    assert_agree(case, *prepared.values())
    return time_together({name: each.call for name, each in prepared.items()})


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
