"""Names the machine that a measurement belongs to."""

import platform
import re
from pathlib import Path

import torch

from torch_ext._extension import _C


def describe_machine() -> str:
    # Virtual machines often give only a brand as the name, so the family and model go with it.
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    processor = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        processor += f" (family {fields['cpu family']}, model {fields['model']})"
    return (
        f"{processor}, {_C.instruction_set()}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}"
    )
