"""Writes a simulated run in the Trace Event format, which Perfetto opens."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from torch_ext.distributed.schedule import Copy, Receive, Reduce, Send
from torch_ext.distributed.simulator.timing import Span
from torch_ext.distributed.topology import Topology
from torch_ext.distributed.verifier import Program


@contextmanager
def timeline(
    file: TextIO, topology: Topology, programs: Sequence[Program]
) -> Iterator[Callable[[Span], None]]:
    """Gives a `record` for `predict`. A host is a process; its ranks and its port are threads."""
    separator = '{"displayTimeUnit": "ns", "traceEvents": [\n'

    def write(host: int, thread: int, **event: object) -> None:
        nonlocal separator
        # Perfetto takes the number 0 for the idle task, and wants thread numbers to be unique.
        file.write(separator + json.dumps({"pid": host + 1, "tid": thread + 1, **event}))
        separator = ",\n"

    def record(span: Span) -> None:
        step = programs[span.rank].steps[span.index_in_steps]
        host = topology.host_index(span.rank)
        details = {"rank": span.rank, "step": span.index_in_steps, "round": span.round}
        if isinstance(step, Copy | Reduce | Send | Receive):
            details["blocks"] = len(step.blocks)
        if isinstance(step, Send | Receive):
            details["peer"] = step.peer
        # Whole nanoseconds, so that rounding never makes neighbouring steps overlap.
        start, end = round(span.start * 1e9), round(span.end * 1e9)
        thread = topology.size + host if span.on_port else span.rank
        name = type(step).__name__
        write(
            host, thread, ph="X", name=name, ts=start / 1e3, dur=(end - start) / 1e3, args=details
        )

    for host, ranks in enumerate(topology.hosts):
        title = f"pod {topology.pod_index(ranks[0])}, host {host}"
        write(host, ranks[0], ph="M", name="process_name", args={"name": title})
        write(host, topology.size + host, ph="M", name="thread_name", args={"name": "port"})
        for rank in ranks:
            write(host, rank, ph="M", name="thread_name", args={"name": f"rank {rank}"})
    yield record
    file.write("\n]}\n")
