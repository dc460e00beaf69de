"""Random collectives beside Gloo: any form, dtype, op, layout, size, interface and rank count."""

import random
from collections.abc import Iterator

import torch

from bench.collectives.cases import MIB, Case
from bench.collectives.ranks import time_on_ranks
from bench.harness import Result, Settings

_INTERFACES = ("blocking", "async", "functional")
_FORMS = {
    "reduce-scatter": ("tensor", "list", "uneven", "coalesced"),
    "all-gather": ("tensor", "list", "uneven", "coalesced"),
    "all-reduce": ("tensor", "coalesced"),
    "reduce": ("tensor",),
    "broadcast": ("tensor",),
    "barrier": ("tensor",),
}
# What Gloo can reduce too.
_OPS = {
    **dict.fromkeys(
        (torch.float32, torch.float64, torch.bfloat16, torch.float16),
        ("SUM", "SUM", "AVG", "PRODUCT", "MIN", "MAX"),
    ),
    **dict.fromkeys(
        (torch.int8, torch.uint8, torch.int32, torch.int64),
        ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"),
    ),
    torch.bool: ("MIN", "MAX"),
    torch.complex64: ("SUM",),
}


def run(settings: Settings) -> Iterator[Result]:
    rng = settings.random("collectives sweep")
    odd, even = rng.sample([3, 5, 7], 2), rng.choice([4, 6, 8])
    for ranks in odd[:1] if settings.quick else sorted([2, *odd, even]):
        largest = MIB if settings.quick else 98 * MIB // ranks
        each = 2 if settings.quick else 9
        drawn = [_draw(rng, interface, largest) for interface in _INTERFACES * each]
        cases = [case for case in drawn if settings.wants(_group(case))]
        for case, times in zip(cases, time_on_ranks(ranks, cases, ["ours", "Gloo"]), strict=True):
            name = f"{case.collective}, {ranks} ranks" + f", {case}" * (
                case.collective != "barrier"
            )
            yield Result(_group(case), name, times["ours"], {"Gloo": times["Gloo"]}, times["copy"])


def _group(case: Case) -> str:
    return f"collectives sweep: {case.interface}"


def _draw(rng: random.Random, interface: str, largest: int) -> Case:
    kinds = [(collective, form) for collective, forms in _FORMS.items() for form in forms]
    if interface == "functional":
        kinds = [kind for kind in kinds if not {"reduce", "barrier", "list", "uneven"} & set(kind)]
    collective, form = rng.choice(kinds)
    if collective == "barrier":
        return Case(collective, 0, interface=interface)
    # Gloo cannot gather complex numbers in this one way.
    only_real = (collective, form, interface) == ("all-gather", "coalesced", "functional")
    dtype = rng.choice([each for each in _OPS if not (only_real and each.is_complex)])
    op = rng.choice(_OPS[dtype]) if "reduce" in collective else Case.op
    # The draw leans to large sizes, where forms and layouts differ most.
    count = round((largest / dtype.itemsize) ** (1 - rng.random() ** 1.5))
    layout = rng.choice(["contiguous", "contiguous", "strided", "transposed"])
    return Case(collective, count * dtype.itemsize, dtype, op, form, layout, interface)
