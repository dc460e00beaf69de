"""The kernels that are checked, and their budgets. A new kernel is one row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Holds for every kernel of a source whose name matches, on every architecture."""

    source: str  # Under csrc/cuda.
    name: str  # A regular expression, for the name without namespaces.
    registers: int  # The most on NVIDIA's GPUs. AMD's compiler is given no such limit.
    stack_bytes: int = 0
    amd_stack_bytes: int = 0


BUDGETS = [
    Budget("scan/real.cu", "scan_kernel", registers=128, amd_stack_bytes=128),
    Budget("reduce.cu", "reduce_kernel", registers=64),
    Budget("gcd.cu", "gcd_kernel", registers=128),
    Budget("selective_scan/forward.cu", "selective_scan_forward", registers=168),
    Budget("selective_scan/backward.cu", "selective_scan_(backward|sums)", registers=200),
]


@dataclass(frozen=True)
class Scan:
    """One pass of the scan kernel. Sizes are in bytes, with 0 for that of the case's dtype."""

    name: str
    form: str  # As in csrc/cuda/scan/float32/forms.h.
    instructions: int  # The budget for an element in both inner loops. AMD's is four times this.
    reads: tuple[int, ...] = (0,)
    writes: tuple[int, ...] = (0,)
    total_reads: tuple[int, ...] | None = None  # If totalling a run reads less.
    is_flagged: bool = False  # Whether it takes the loop that has selections.
    # The least share of a copy's bandwidth that must be predicted, for float32 and bfloat16.
    shares: tuple[float, float] = (0.8, 0.6)


_RECURRENCE = "Float32Recurrence<(RecurrenceUse){}>"
_PLAIN, _TRANSPOSED, _WEIGHTED, _ANY = map(_RECURRENCE.format, range(4))
_THREE, _LOG = (0, 0, 0), (0.6, 0.6)

SCANS = [
    Scan("cumsum, and its backward", "Float32Sum", 26),
    Scan("cumprod", "Float32Product", 54),
    Scan("cumprod backward: products", "Float32Product", 74, writes=(8,), is_flagged=True),
    Scan("cumprod backward: gradient", _ANY, 124, (0, 0, 8), (0,), (0, 0)),
    Scan("cummax", "Float32Extremum", 46, writes=(0, 8)),
    Scan("cummax backward", "Float32RecordSum", 70, reads=(0, 8)),
    Scan("linear_scan", _PLAIN, 61, reads=(0, 0)),
    Scan("linear_scan backward: b", _TRANSPOSED, 72, reads=(0, 0), shares=(0.8, 0.5)),
    Scan("linear_scan backward: a", _WEIGHTED, 68, _THREE, (0,), (0, 0)),
    Scan("logcumsumexp", "Float32LogSum", 63, shares=(0.6, 0.45)),
    Scan(
        "logcumsumexp backward: correction",
        "Float32SoftmaxCorrection",
        82,
        _THREE,
        (0,),
        (0,),
        shares=_LOG,
    ),
    Scan(
        "logcumsumexp backward: gradient",
        "Float32SoftmaxSum",
        88,
        _THREE,
        (0,),
        (0, 0),
        shares=_LOG,
    ),
]


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    multiprocessors: int
    clock: float  # Boost, in Hz.
    copy_bandwidth: float  # Bytes read and written in a second.
    float64_rate: int  # Results in a clock on a multiprocessor, as RATES has for the other units.


CARDS = [
    Card("H100", "sm_90", 132, 1.98e9, 3.0e12, float64_rate=64),
    Card("RTX 4090", "sm_89", 128, 2.52e9, 1.0e12, float64_rate=2),
]
RATES = {"issue": 128, "float32": 128, "multiply": 64, "logic": 64, "shared": 32, "special": 16}
# No kernel keeps a unit busy all the time. This is an assumption, not a published figure.
UTILIZATION = 0.8

# A multiprocessor's shared memory in KiB, its registers, and the tile in csrc/cuda/tuning.h.
CAPACITY = {
    "sm_80": (164, 65536, 40),
    "sm_89": (100, 65536, 40),
    "sm_90": (228, 65536, 40),
    "sm_120": (100, 65536, 40),
    "gfx906": (64, 65536, 20),
    "gfx942": (64, 131072, 20),
}
