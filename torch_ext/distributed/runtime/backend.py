"""Creates a group's backend. This is all the Python that the backend runs."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._extension import _C, require
from torch_ext.distributed import planner
from torch_ext.distributed.rank_table import read_topology
from torch_ext.distributed.runtime.discovery import Neighbourhood
from torch_ext.distributed.runtime.processes import Process
from torch_ext.distributed.runtime.rendezvous import Rendezvous
from torch_ext.distributed.runtime.shared_tensors import uses_our_backend
from torch_ext.distributed.topology import Topology

require("comm", 'init_process_group("torch_ext")')

# The default group's live ranks on this machine, which a subgroup watches from its start.
_neighbours: dict[int, Process] = {}


@atexit.register
def drain_at_exit() -> None:
    # The interpreter sets last_value when an exception ends the program.
    _C.comm.drain_all(hasattr(sys, "last_value"))


def create_backend(options: Any) -> Any:
    """Whatever goes wrong on one rank, all raise."""
    rank, size = options.group_rank, options.group_size
    global_ranks = list(options.global_ranks_in_group)
    # The default group is created without a list of ranks.
    is_default = not global_ranks
    if is_default or not uses_our_backend(None, torch.device("cpu")):
        _neighbours.clear()
    numbers = global_ranks or range(size)
    rendezvous = Rendezvous(options.store, rank, numbers, options.timeout, _neighbours)
    with ExitStack() as cleanup, rendezvous.sharing_errors():
        neighbourhood = Neighbourhood(rendezvous, cleanup)
        algorithm = os.environ.get("TORCH_EXT_ALGORITHM", "").strip()
        _require_equal(rendezvous, "TORCH_EXT_ALGORITHM", algorithm)
        topology = _find_topology(rendezvous, neighbourhood, global_ranks)
        choices = planner.plan(topology, rank, rendezvous.gather, algorithm or None)

        host = topology.host_of(rank)
        if rank == host[0]:
            neighbourhood.hand_out_files(host)
        rendezvous.gather(None)
        ring = None
        if rank == host[0] and len(topology.hosts) > 1:
            index = topology.host_index(rank)
            ring = rendezvous.connect_gloo("leaders", index, len(topology.hosts))
        backend = _C.comm.create_backend(
            rank,
            topology.hosts,
            global_ranks,
            [(shared, choice) for (_, shared), each in choices.items() for choice in each],
            *neighbourhood.receive_files(),
            rendezvous.gloo,
            ring,
            options.timeout,
        )
        rendezvous.gather(None)
    if is_default:
        _neighbours.update(
            each for each in rendezvous.neighbours.items() if not each[1].has_ended()
        )
    # No rank may leave, and take the store with it, while another still reads it.
    backend.barrier().wait()
    return backend


def _find_topology(
    rendezvous: Rendezvous, neighbourhood: Neighbourhood, global_ranks: Sequence[int]
) -> Topology:
    setting = os.environ.get("TORCH_EXT_TOPOLOGY", "").strip()
    declared = read_topology(setting) if setting else None
    _require_equal(rendezvous, "TORCH_EXT_TOPOLOGY", str(declared or ""))
    if declared is None:
        leaders = rendezvous.gather(neighbourhood.lowest_neighbour())
        return Topology.from_labels([(0, leader) for leader in leaders])

    world_size = dist.get_world_size() if global_ranks else rendezvous.size
    if declared.size != world_size:
        raise ValueError(
            f"TORCH_EXT_TOPOLOGY={setting} has {declared.size} ranks, but the job has {world_size}"
        )
    numbers = global_ranks or range(world_size)
    topology = declared.subgroup(numbers)
    leader = topology.host_of(rendezvous.rank)[0]
    if not neighbourhood.can_share_with(leader):
        raise ValueError(
            f"TORCH_EXT_TOPOLOGY puts rank {numbers[leader]} and rank {numbers[rendezvous.rank]} "
            "on one host, but they cannot share memory: for that they must run as one user, "
            "on one machine and in one network namespace"
        )
    rendezvous.gather(None)
    return topology


def _require_equal(rendezvous: Rendezvous, variable: str, value: str) -> None:
    values = [each or "none" for each in rendezvous.gather(value)]
    for rank, other in enumerate(values):
        if other != values[0]:
            what = variable.removeprefix("TORCH_EXT_").lower()
            raise rendezvous.together(
                ValueError(
                    f"ranks disagree on the {what} in {variable}: "
                    f"rank 0 has {values[0]}, rank {rank} has {other}"
                )
            )
