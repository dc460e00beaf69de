"""Creates a group's backend. This is all the Python that the backend runs."""

import atexit
import os
import resource
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torch_ext._compat import sequence_numbers
from torch_ext._compat.process_groups import flight_recorder_follows_backends
from torch_ext._extension import _C, require
from torch_ext.distributed import planner
from torch_ext.distributed.rank_table import read_topology
from torch_ext.distributed.runtime import network
from torch_ext.distributed.runtime.discovery import Address, Inbox, create_files
from torch_ext.distributed.runtime.processes import Process
from torch_ext.distributed.runtime.rendezvous import Rendezvous
from torch_ext.distributed.runtime.shared_tensors import uses_our_backend
from torch_ext.distributed.topology import Topology

require("comm", 'init_process_group("torch_ext")')
sequence_numbers.install()

_MAX_CACHED_TABLES = 32

# The default group's live ranks on this machine, which a subgroup watches from its start.
_watched: dict[int, Process] = {}

# Recent plans, by their id, each with its translation for the executor.
_tables: dict[int, tuple[Any, Any]] = {}


@atexit.register
def drain_at_exit() -> None:
    # The interpreter sets last_value when an exception ends the program.
    _C.comm.drain_all(hasattr(sys, "last_value"))


def create_backend(options: Any) -> Any:
    """Torch calls this for init_process_group and new_group."""
    # The default group is created without a list of ranks.
    global_ranks = options.global_ranks_in_group or range(options.group_size)
    is_default = not options.global_ranks_in_group
    if is_default or not uses_our_backend(None, torch.device("cpu")):
        _watched.clear()
    return _create(options.store, options.group_rank, global_ranks, options.timeout, is_default)


def _create(
    store: dist.Store,
    rank: int,
    global_ranks: Sequence[int],
    timeout: timedelta,
    is_default: bool = False,
) -> Any:
    """Whatever goes wrong on one rank, all raise. The backend calls this too, for split_group."""
    with ExitStack() as cleanup:
        inbox = Inbox(timeout.total_seconds(), cleanup)
        algorithm = os.environ.get("TORCH_EXT_ALGORITHM", "").strip()
        greeting = [inbox.address, algorithm, _max_file_bytes()]
        rendezvous = Rendezvous(store, rank, global_ranks, timeout, _watched, greeting)
        cleanup.enter_context(rendezvous.sharing_errors())
        addresses, algorithms, file_limits = zip(*rendezvous.greetings, strict=True)
        _require_equal(rendezvous, "TORCH_EXT_ALGORITHM", algorithms)

        world_size = len(global_ranks) if is_default else dist.get_world_size()
        topology, files = _find_hosts(
            rendezvous, list(map(Address._make, addresses)), world_size, cleanup
        )
        plan = planner.plan(topology, rank, rendezvous.gather, algorithm or None)
        gloo, ring = None, {}
        if len(topology.hosts) > 1:
            ring = network.connect_ring(rendezvous, [host[0] for host in topology.hosts], cleanup)
            rendezvous.gather(None)  # Gloo's own wait would name nobody, and miss Ctrl-C.
            gloo = network.connect_gloo(rendezvous)
        backend = _C.comm.create_backend(
            rank,
            topology.hosts,
            global_ranks,
            _schedule_table(plan, rank),
            files or inbox.receive(rendezvous.secret),
            min(file_limits),
            gloo,
            ring,
            timeout,
            flight_recorder_follows_backends(),
            _create,
        )
        rendezvous.gather(None)
    if is_default:
        _watched.update(each for each in rendezvous.watched.items() if not each[1].has_ended())
    # No rank may leave, and take the store with it, while another still reads it.
    backend.barrier().wait()
    return backend


def _find_hosts(
    rendezvous: Rendezvous, addresses: Sequence[Address], world_size: int, cleanup: ExitStack
) -> tuple[Topology, list[int]]:
    """Returns the topology and, on a host's leader, the files that it has sent to the others."""
    rank, numbers = rendezvous.rank, rendezvous.global_ranks
    setting = os.environ.get("TORCH_EXT_TOPOLOGY", "").strip()
    declared = read_topology(setting) if setting else None
    topology = declared.subgroup(numbers) if declared and declared.size == world_size else None

    candidates = topology.host_of(rank) if topology else range(rendezvous.size)
    reachable = (each for each in candidates if each == rank or addresses[each].can_share_memory())
    leader, files = next(reachable), []
    if leader == rank:
        files = create_files(cleanup)
        for other in reachable:
            addresses[other].send(files, rendezvous.secret, rendezvous.timeout.total_seconds())
    settings, leaders = zip(*rendezvous.gather([str(declared or ""), leader]), strict=True)

    _require_equal(rendezvous, "TORCH_EXT_TOPOLOGY", settings)
    if declared is None:
        return Topology.from_labels([(0, each) for each in leaders]), files
    if topology is None:
        fault = f"={setting} has {declared.size} ranks, but the job has {world_size}"
        raise rendezvous.together(ValueError(f"TORCH_EXT_TOPOLOGY{fault}"))
    for host in topology.hosts:
        for other in host:
            if leaders[other] != host[0]:
                fault = (
                    f"puts rank {numbers[host[0]]} and rank {numbers[other]} on one host, but they "
                    "cannot share memory: for that they must run as one user, on one machine and "
                    "in one network namespace"
                )
                raise rendezvous.together(ValueError(f"TORCH_EXT_TOPOLOGY {fault}"))
    return topology, files


def _require_equal(rendezvous: Rendezvous, variable: str, values: Sequence[str]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            what = variable.removeprefix("TORCH_EXT_").lower()
            raise rendezvous.together(
                ValueError(
                    f"ranks disagree on the {what} in {variable}: "
                    f"rank 0 has {values[0] or 'none'}, rank {rank} has {value or 'none'}"
                )
            )


def _max_file_bytes() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _schedule_table(plan: Any, rank: int) -> Any:
    """The planner returns the same object for groups of one shape, so it is translated once."""
    if (entry := _tables.get(id(plan))) is None:
        if len(_tables) >= _MAX_CACHED_TABLES:
            _tables.clear()
        choices = [(shared, choice) for (_, shared), each in plan.items() for choice in each]
        entry = _tables[id(plan)] = plan, _C.comm.ScheduleTable(choices, rank)
    return entry[1]
