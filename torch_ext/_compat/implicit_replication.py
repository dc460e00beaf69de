"""Tells whether the caller is inside DTensor's `implicit_replication()`, which has no getter.

Needed for: torch 2.11 and later.
"""

from torch.distributed.tensor import DTensor


def replicates_implicitly() -> bool:
    return DTensor._op_dispatcher._allow_implicit_replication
