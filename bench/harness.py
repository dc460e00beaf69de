"""What every suite takes and gives."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from torch_ext._timing import time_interleaved

Call = Callable[[], object]


@dataclass(frozen=True)
class Settings:
    seed: int
    quick: bool  # Fewer and smaller cases, and no peers that must be compiled or installed.
    only: str = ""  # Groups whose name lacks this text are left out.
    tiny: bool = False  # Sizes that show only whether the benchmark itself works.
    device: str = "cuda"  # Of the gpu suite.
    failures: list[str] = field(default_factory=list)

    def size(self, count: int) -> int:
        """How many elements or bytes to use, where a real run uses `count`."""
        return min(count, 256) if self.tiny else count

    @contextlib.contextmanager
    def case(self, label: str) -> Iterator[None]:
        """Reports an exception in its block as a failure, and lets the run go on."""
        try:
            yield
        except Exception as error:
            print(f"FAILED: {label}\n{traceback.format_exc()}", flush=True)
            cause = str(error).strip().partition("\n")[0]
            self.failures.append(f"{label}: {type(error).__name__}: {cause}")

    def wants(self, group: str) -> bool:
        return self.only in group

    def random(self, purpose: str) -> random.Random:
        """A stream of its own for each purpose, so that leaving one out changes no other."""
        rng = random.Random(f"{self.seed} {purpose}")
        torch.manual_seed(rng.getrandbits(32))
        return rng


@dataclass(frozen=True)
class Result:
    group: str  # One row of the summary and of the chart.
    case: str
    seconds: float
    peers: Mapping[str, float]  # Their seconds; the fastest counts.
    copy_seconds: float | None = None  # A copy of the same bytes.
    note: str = ""
    # False where the peer is a yardstick, such as a no-op, and not something users could call.
    rival: bool = True

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.best_peer] / self.seconds


Group = Callable[[str, Settings, random.Random], Iterator[Result]]


def run_groups(settings: Settings, groups: Mapping[str, Group]) -> Iterator[Result]:
    """Runs the wanted groups, each with its name, the settings and its own random stream."""
    for name, group in groups.items():
        if settings.wants(name):
            with settings.case(f"the rest of {name}"):
                yield from group(name, settings, settings.random(name))


def race(
    group: str, case: str, ours: Call, peers: Mapping[str, Call], copy: Call | None = None
) -> Result:
    """Times CPU calls in turns. The caller has compared their results."""
    times = time_interleaved({"ours": ours, **peers, **({"copy": copy} if copy else {})})
    return Result(group, case, times["ours"], {p: times[p] for p in peers}, times.get("copy"))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
