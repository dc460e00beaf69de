"""The running release of torch, to compare as in `TORCH >= (2, 11)`.

`torch.__version__` sorts a vendor's build such as 2.11.0a0+abc below 2.11, though it has that
release's features and faults.

Needed for: every torch.
"""

import torch


def release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


TORCH = release(torch.__version__)
