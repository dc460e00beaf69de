"""_torch_ext_autoload.py works around torch's table of plugins."""

import os
import subprocess
import sys

import pytest

from torch_ext._compat.version import TORCH

JOB = """
import torch.distributed as dist
dist.Backend.register_backend("unused", print, devices=["cpu"])
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name())
"""


@pytest.mark.skipif(TORCH < (2, 11), reason="known only for the releases that have our backend")
def test_up_to_2_13_any_plugin_costs_a_gloo_job_its_default_backend():
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "GLOO_SOCKET_IFNAME": "lo"}
    name = subprocess.check_output([sys.executable, "-c", JOB], env=environment, text=True).strip()
    assert name == ("undefined" if TORCH <= (2, 13) else "gloo")
