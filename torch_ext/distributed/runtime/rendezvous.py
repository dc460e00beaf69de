"""How the ranks of a new group tell each other things, through its store."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_ext.distributed.runtime.processes import Process

_SECONDS_BEFORE_SLEEPING = 0.001
_SECONDS_BEFORE_SUSPICION = 0.5
_SECONDS_TO_LEAVE = 5


class Rendezvous:
    """Every rank makes the same calls, in the same order.

    The constructor returns once all ranks have arrived, with each one's `greeting`, a JSON value,
    in `greetings`. `watched` are the processes on this machine, by global rank, whose death ends a
    wait. Those that are given here are watched before they arrive.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        watched: Mapping[int, Process],
        greeting: Any,
    ) -> None:
        self.rank, self.size, self.timeout = rank, len(global_ranks), timeout
        self.global_ranks = global_ranks
        self.watched = {each: watched[each] for each in global_ranks if each in watched}
        self._root_store, self._round, self._has_failed = store, 0, False
        self._process = Process.own()
        self.secret = ""
        self.store = store

        arrival = json.dumps([self._process, greeting])
        self._open(arrival) if rank == 0 else self._join(arrival)
        processes, self.greetings = zip(*self._read_round(), strict=True)
        for number, process in zip(global_ranks, map(Process._make, processes), strict=True):
            if process.is_beside(self._process):
                self.watched[number] = process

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
            if not self._has_failed:
                self._exchange({"error": str(error), "bad_input": isinstance(error, ValueError)})
                self.together(error)
            raise

    def together(self, error: Exception) -> Exception:
        """Returns an error that every rank is about to raise.

        The store may live in rank 0 and end with it, so that rank waits until the others have read
        what they need.
        """
        self._has_failed = True
        with suppress(dist.DistError):
            self.store.add("left", 1)
            if self.rank == 0:
                self._poll(lambda: self.store.add("left", 0) == self.size, _SECONDS_TO_LEAVE)
        return error

    # A store outlives its groups, and torch reuses their names, as does a job that is restarted.
    # So rank 0 makes up a secret, under which all keys lie, and completes the first round last.

    def _open(self, arrival: str) -> None:
        self._use(secrets.token_hex(16))
        self.store.set("0/0", arrival)
        self._root_store.set("secret", self.secret)
        self._await(lambda: self.store.add("0/count", 0) == self.size - 1)
        self.store.set("0/complete", "")

    def _join(self, arrival: str) -> None:
        """Signs in under each secret that appears, until its rank 0 answers."""
        signed_in = False

        def is_answered() -> bool:
            nonlocal signed_in
            if signed_in and self.store.check(["0/complete"]):
                return True
            if not self._root_store.check(["secret"]):
                return False
            if (secret := self._root_store.get("secret").decode()) != self.secret:
                self._use(secret)
                # A round that has ended without this rank was an earlier group's.
                signed_in = not self.store.check(["0/complete"]) and not self.store.check(["dead"])
                if signed_in:
                    self.store.set(f"0/{self.rank}", arrival)
                    self.store.add("0/count", 1)
                    self._watch_rank_0()
                else:  # Its keys must not count.
                    self.store = dist.PrefixStore(secrets.token_hex(16), self.store)
            return False

        self._await(is_answered)

    def _use(self, secret: str) -> None:
        self.secret, self.store = secret, dist.PrefixStore(secret, self._root_store)

    def _watch_rank_0(self) -> None:
        """Unless it has ended already, as it has in a job that is being restarted."""
        process = Process._make(json.loads(self.store.get("0/0"))[0])
        if process.is_beside(self._process) and not process.has_ended():
            self.watched[self.global_ranks[0]] = process

    def _exchange(self, answer: dict[str, Any]) -> list[Any]:
        self._round += 1
        self.store.set(f"{self._round}/{self.rank}", json.dumps(answer))
        # One key stands for all, so that polling costs the store little however many they are.
        complete = f"{self._round}/complete"
        if self.store.add(f"{self._round}/count", 1) == self.size:
            self.store.set(complete, "")
        else:
            self._await(lambda: self.store.check([complete]))
        return self._read_round()

    def _read_round(self) -> list[Any]:
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        return [json.loads(text) for text in self.store.multi_get(keys)]

    def _await(self, condition: Callable[[], bool]) -> None:
        if self._poll(condition, self.timeout.total_seconds(), self._raise_for_a_death):
            return
        others = (rank for rank in range(self.size) if rank != self.rank)
        absent = [rank for rank in others if not self.store.check([f"{self._round}/{rank}"])]
        if 0 in absent and self._round == 0:  # The others cannot sign in without it.
            absent = [0]
        names = ", ".join(f"rank {self.global_ranks[rank]}" for rank in absent[:8] or [0])
        more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
        raise self._give_up(
            f"rank {self.global_ranks[self.rank]} timed out after "
            f"{self.timeout // timedelta(milliseconds=1)} ms, waiting for {names}{more} "
            "to create the group"
        )

    @staticmethod
    def _poll(
        condition: Callable[[], bool], seconds: float, when_slow: Callable[[], None] = lambda: None
    ) -> bool:
        """It polls because Ctrl-C cannot interrupt the store's own wait."""
        start = time.monotonic()
        while not condition():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            if waited > _SECONDS_BEFORE_SUSPICION:
                when_slow()
            if waited < _SECONDS_BEFORE_SLEEPING:
                os.sched_yield()
            else:
                time.sleep(min(waited / 8, 0.1))
        return True

    def _raise_for_a_death(self) -> None:
        """Names the first death that any rank has seen, since others follow from it."""
        dead = next((str(rank) for rank, each in self.watched.items() if each.has_ended()), None)
        if self.secret and dead:
            self.store.compare_set("dead", "", dead)
        if self.secret and self.store.check(["dead"]):
            dead = self.store.get("dead").decode()
        if dead:
            raise self._give_up(f"rank {dead} has died or exited while the group was created")

    def _give_up(self, cause: str) -> Exception:
        self._has_failed = True  # Telling the others would take a timeout.
        return dist.DistBackendError(f"torch_ext: {cause}")
