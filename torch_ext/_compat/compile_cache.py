"""Adds to the keys of torch.compile's caches what torch leaves out of them.

A cached backward graph was traced from an op's derivative, but the key holds only the op's name, so
the graph would outlive an upgrade of this package. A graph of DTensors holds its rank's place in
the mesh, but the key does not, so ranks that share a cache would run each other's graphs.

Needed for: every torch that caches backward graphs, from 2.6.
"""

import functools
import hashlib
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def fingerprint() -> str:
    """A hash of all the code that can shape a graph."""
    patterns = ("_C.*", "_compat/*.py", "graph/*.py")
    files = sorted(file for pattern in patterns for file in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def key_by_build() -> None:
    from torch._inductor import config

    # This table is for the versions of outside code, and a program is less likely to overwrite it
    # than the tag.
    versions = getattr(config, "unsafe_marked_cacheable_functions", None)
    if isinstance(versions, dict):
        config.unsafe_marked_cacheable_functions = {**versions, "torch_ext": fingerprint()}
    else:
        _append_to_tag(f" torch_ext {fingerprint()};")


def key_by_rank() -> None:
    _append_to_tag(f" rank {torch.distributed.get_rank()};")


def _append_to_tag(suffix: str) -> None:
    config = getattr(torch.compiler, "config", None)
    if config and hasattr(config, "cache_key_tag") and suffix not in config.cache_key_tag:
        config.cache_key_tag += suffix
