"""The level of the innermost vmap, for the batching rules in C++ (csrc/ops/batch.cpp).

The C++ header that gives it includes another header, which torch's wheels leave out.

Needed for: every torch.
"""

from torch._C._functorch import maybe_current_level as current_level

__all__ = ["current_level"]
