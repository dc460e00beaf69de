"""Topologies and recipes to test on."""

import itertools
import random

from torch_ext.distributed.algorithms import ALGORITHMS
from torch_ext.distributed.planner import Recipe
from torch_ext.distributed.schedule import Collective
from torch_ext.distributed.topology import Topology

ALL_TO_ALL = Recipe(Collective.ALL_TO_ALL, ("direct",) * 3)


def from_cuts(cuts, rng=None):
    """Between neighbouring ranks, cut 1 starts a host and cut 2 a pod. `rng` interleaves them."""
    labels = [(0, 0)]
    for cut in cuts:
        pod, host = labels[-1]
        labels.append((pod + (cut == 2), host + (cut > 0)))
    if rng is not None:
        rng.shuffle(labels)
    return Topology.from_labels(labels)


def every_layout(ranks):
    """Each sequence of pods and host sizes. Any other layout only renames the ranks of one."""
    return [from_cuts(cuts) for cuts in itertools.product(range(3), repeat=ranks - 1)]


def uneven_layout(seed, ranks):
    rng = random.Random(seed)
    weights = [rng.choice([1, 6, 20]), rng.choice([1, 4]), rng.choice([0, 1])]
    return from_cuts(rng.choices(range(3), weights, k=ranks - 1), rng)


def every_recipe(topology, names=None):
    """Each form of the collectives that algorithms make, with each one or `names` by level."""
    one_host = len(topology.hosts) == 1
    for algorithms in [names] if names else [(name,) * 3 for name in ALGORITHMS]:
        for collective in (Collective.REDUCE_SCATTER, Collective.ALL_GATHER, Collective.ALL_REDUCE):
            yield Recipe(collective, algorithms)
            if one_host or collective is not Collective.ALL_GATHER:
                yield Recipe(collective, algorithms, shared=True)
        if topology.size > 1:
            yield Recipe(Collective.ALL_REDUCE, algorithms, replicated=True)
        if not one_host:
            yield Recipe(Collective.ALL_REDUCE, algorithms, replicated=True, shared=True)


def rank_table(pods):
    """Declares pods of hosts of ranks, in reverse order."""
    hosts = [host for pod in pods for host in pod]
    servers = [
        {
            "server_id": f"node-{host[0]}",
            "device": [{"device_id": str(i), "rank_id": str(r)} for i, r in enumerate(host)],
        }
        for host in reversed(hosts)
    ]
    table = {"status": "completed", "version": "1.0", "server_count": str(len(hosts))}
    if len(pods) > 1:
        members = [[{"server_id": f"node-{host[0]}"} for host in pod] for pod in pods[::-1]]
        listed = [{"super_pod_id": str(i), "server_list": m} for i, m in enumerate(members)]
        table = {"status": "completed", "version": "1.2", "super_pod_list": listed}
    return table | {"server_list": servers}
