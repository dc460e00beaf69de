"""The reduce-scatter algorithms. To add one, write it in the terms of merge.py and list it here."""

from torch_ext.distributed.algorithms.direct import direct
from torch_ext.distributed.algorithms.halving import halving
from torch_ext.distributed.algorithms.merge import Algorithm

ALGORITHMS: dict[str, Algorithm] = {"direct": direct, "halving": halving}
