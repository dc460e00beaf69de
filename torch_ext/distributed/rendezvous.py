"""How the ranks of a new group tell each other things, through its store."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_ext.distributed import gloo


class Rendezvous:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._turn = 0
        # A store outlives its groups, and torch reuses their names. Keys under a fresh secret
        # cannot be those of an earlier group.
        if rank == 0:
            store.set("secret", secrets.token_hex(16))
        store.wait(["secret"], timeout)
        self.secret = store.get("secret").decode()
        self._store = dist.PrefixStore(self.secret, store)
        self.gloo = self.connect_gloo("ranks", rank, size)
        self.gather(None)
        if rank == 0:
            store.delete_key("secret")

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
        self._store.wait(keys, self.timeout)
        return [json.loads(text) for text in self._store.multi_get(keys)]
