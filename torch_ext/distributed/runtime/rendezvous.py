"""How the ranks of a new group tell each other things, through its store."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_ext.distributed.runtime import gloo
from torch_ext.distributed.runtime.processes import Process

_SECONDS_BEFORE_SUSPICION = 0.5


class Rendezvous:
    """Every rank makes the same calls, in the same order.

    `neighbours` are the processes on this machine, by rank in the job, whose end is watched for.
    Those that are given here are watched before they arrive.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        neighbours: Mapping[int, Process],
    ) -> None:
        self.rank, self.size, self.timeout = rank, len(global_ranks), timeout
        self._global_ranks = global_ranks
        self.neighbours = {each: neighbours[each] for each in global_ranks if each in neighbours}
        self._turn = 0
        # A store outlives its groups, and torch reuses their names. Keys under a fresh secret
        # cannot be those of an earlier group.
        if rank == 0:
            store.set("secret", secrets.token_hex(16))
        if not self._appears(store, "secret", self._find_dead_neighbour):
            raise self._timed_out([0])
        self.secret = store.get("secret").decode()
        self._store = dist.PrefixStore(self.secret, store)
        own = Process.own()
        try:
            arrived = map(Process._make, self.gather(own))
        finally:
            if rank == 0:
                store.delete_key("secret")
        for number, process in zip(global_ranks, arrived, strict=True):
            if process.is_beside(own):
                self.neighbours[number] = process
        # Gloo's own wait would name nobody, and miss Ctrl-C or a rank that died after it arrived.
        self.gather(None)
        self.gloo = self.connect_gloo("ranks", rank, self.size)

    def connect_gloo(self, name: str, rank: int, size: int) -> Any:
        return gloo.connect(dist.PrefixStore(name, self._store), rank, size, self.timeout)

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's JSON value. If a rank has reported an error instead, all raise."""
        answers = self._exchange({"value": value})
        for rank, answer in enumerate(answers):
            if "error" in answer:
                kind: Callable[[str], Exception]
                kind = ValueError if answer["bad_input"] else dist.DistBackendError
                raise self.together(kind(f"torch_ext: on rank {rank}: {answer['error']}"))
        return [answer["value"] for answer in answers]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Reports an error of this rank alone to the others, who must be heading for `gather`."""
        try:
            yield
        except Exception as error:
            if self._turn >= 0:
                self._exchange({"error": str(error), "bad_input": isinstance(error, ValueError)})
                self.together(error)
            raise

    def together(self, error: Exception) -> Exception:
        """Returns an error that every rank is about to raise, once none needs the store any more.

        The store may live in rank 0, and end with it.
        """
        self._turn = -1
        self.gloo.barrier().wait()
        return error

    def _exchange(self, answer: dict[str, Any]) -> list[dict[str, Any]]:
        self._turn += 1
        keys = [f"{self._turn}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(answer))
        # One key stands for all, so that polling costs the store little however many they are.
        complete = f"{self._turn}/complete"
        if self._store.add(f"{self._turn}/count", 1) == self.size:
            self._store.set(complete, "")
        elif not self._appears(self._store, complete, self._find_dead_rank):
            absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            if absent:
                raise self._timed_out(absent)
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def _appears(self, store: dist.Store, key: str, find_dead: Callable[[], int | None]) -> bool:
        """Polls until the timeout, because Ctrl-C cannot interrupt the store's own wait."""
        start = time.monotonic()
        while not store.check([key]):
            waited = time.monotonic() - start
            if waited > self.timeout.total_seconds():
                return False
            if waited > _SECONDS_BEFORE_SUSPICION and (dead := find_dead()) is not None:
                raise self._gave_up(f"rank {dead} has died or exited while the group was created")
            time.sleep(min(0.0005 + waited / 8, 0.1))
        return True

    def _find_dead_neighbour(self) -> int | None:
        return next((rank for rank, each in self.neighbours.items() if each.has_ended()), None)

    def _find_dead_rank(self) -> int | None:
        """The first death that any rank has seen, since others follow from it."""
        if (dead := self._find_dead_neighbour()) is not None:
            self._store.compare_set("dead", "", str(dead))
        return int(self._store.get("dead")) if self._store.check(["dead"]) else None

    def _timed_out(self, absent: Sequence[int]) -> Exception:
        names = ", ".join(f"rank {self._global_ranks[rank]}" for rank in absent[:8])
        more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
        return self._gave_up(
            f"rank {self._global_ranks[self.rank]} timed out after "
            f"{self.timeout // timedelta(milliseconds=1)} ms, waiting for {names}{more} "
            "to create the group"
        )

    def _gave_up(self, cause: str) -> Exception:
        self._turn = -1  # Telling the others would take a timeout.
        return dist.DistBackendError(f"torch_ext: {cause}")
