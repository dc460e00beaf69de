"""Compiles the GPU kernels, prints what their machine code costs, and fails if a budget is passed.

.ci/check-gpu-budgets installs the compilers and runs this. docs/gpu.md explains the figures.
"""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.machine_code import compilers, counting, disassembly
from bench.machine_code.cases import BUDGETS, CAPACITY, CARDS, RATES, SCANS, UTILIZATION, Card, Scan
from bench.machine_code.counting import Counts, Flow, total
from bench.machine_code.disassembly import Kernel

DTYPES = {"float32": 4, "bfloat16": 2}
SHOWN_UNITS = ["float32", "multiply", "logic", "special", "shared", "control", "float64"]
NODE_BYTES = 48  # What the tree takes of shared memory for each thread, roughly.

failures: list[str] = []


def require(condition: bool, message: str) -> None:
    if not condition:
        failures.append(message)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [
        [f"{x:.1f}" if isinstance(x, float) else str(x) for x in row] for row in [header, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n## {title}\n")
    for row in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


@dataclass
class Case:
    """A scan of one dtype on one architecture, tiled as tiling.cu tiles a line."""

    scan: Scan
    dtype: str
    kernel: Kernel
    flow: Flow

    def __post_init__(self) -> None:
        scan, size = self.scan, DTYPES[self.dtype]
        self.reads, self.writes, total_reads = (
            [one or size for one in sizes]
            for sizes in (scan.reads, scan.writes, scan.total_reads or scan.reads)
        )
        self.label = f"{scan.name}, {self.dtype}, {self.kernel.architecture}"
        self.totalling = counting.find_inner_loop(self.flow, total_reads, [])
        self.writing = counting.find_inner_loop(self.flow, self.reads, self.writes)
        self.loops = [self.totalling.loop, self.writing.loop]
        # AMD's compiler turns a choice into a chain of tests, so the shortest path skips all work.
        # The longest one takes both the plain and the flagged code, which gives an upper bound.
        self.is_amd = not self.kernel.architecture.startswith("sm_")
        self.inner = self.totalling.flagged if self.is_amd else self.totalling.plain
        self.inner = self.inner + (
            self.writing.flagged if self.is_amd or scan.is_flagged else self.writing.plain
        )

        self.traffic = sum(self.reads + self.writes)
        staged = self.traffic - (self.reads[0] if self.reads[0] == self.writes[0] else 0)
        self.run = {2: 110, 4: 66 if size == 2 else 55, 6: 66}.get(staged, 33)
        shared_kib, registers, tile_kib = CAPACITY[self.kernel.architecture]
        self.threads = 128 if 128 * self.run * staged <= tile_kib << 10 else 64
        shared = min(self.threads * self.run * staged, tile_kib << 10) + self.threads * NODE_BYTES
        by_registers = registers // (self.threads * -(-self.kernel.registers // 8) * 8)
        self.resident_threads = self.threads * min(by_registers, (shared_kib << 10) // shared)

    def per_element(self) -> Counts:
        vectors = ([size * self.run / 16 for size in sizes] for sizes in (self.reads, self.writes))
        outer = counting.RunCosts(self.flow, self.loops).of(*vectors, self.threads)
        return total([(1, self.inner), (1 / self.run, outer)])

    def check(self) -> None:
        count, budget = self.inner.total(), self.scan.instructions * (4 if self.is_amd else 1)
        require(count <= budget, f"{self.label}: {count:.0f} instructions, over {budget}")
        require(not self.inner["float64"], f"{self.label}: float64 in an inner loop")
        local = sum(self.flow.counts[b]["local"] for loop in self.loops for b in loop.blocks)
        require(not local, f"{self.label}: local memory in an inner loop")


def predict(case: Case, card: Card) -> list[object]:
    counts = case.per_element()
    demands = {**counts, "issue": counts.total()}
    clocks_in_a_copy = case.traffic / card.copy_bandwidth * card.multiprocessors * card.clock
    loads = {
        unit: demands.get(unit, 0) / rate / clocks_in_a_copy
        for unit, rate in {**RATES, "float64": card.float64_rate}.items()
    }
    busiest = max(loads, key=loads.__getitem__)
    time = max(1, loads[busiest] / UTILIZATION)
    target = case.scan.shares[case.dtype != "float32"]
    require(1 / time >= target, f"{case.label}: {1 / time:.0%} of a copy, under {target:.0%}")
    load = f"{busiest} {loads[busiest]:.0%}"
    return [float(counts.total()), float(counts["float64"]), load, f"{time:.2f}", f"{1 / time:.0%}"]


def load_kernels(architectures: Sequence[str]) -> Iterator[tuple[str, Kernel]]:
    nvidia = [name for name in architectures if name.startswith("sm_")]
    amd = [name for name in architectures if name not in nvidia]
    toolchains = [compilers.nvidia_toolchain(nvidia)] if nvidia else []
    toolchains += [compilers.amd_toolchain(amd)] if amd else []
    sources = dict.fromkeys(budget.source for budget in BUDGETS)
    roots = {toolchain.name: toolchain.root for toolchain in toolchains}
    for (name, source), path in compilers.compile_objects(toolchains, sources).items():
        if name == "cuda":
            kernels = disassembly.nvidia_kernels(path, roots[name])
        else:
            kernels = [k for one in amd for k in disassembly.amd_kernels(path, roots[name], one)]
        yield from ((source, kernel) for kernel in kernels)


def check_resources(kernels: Sequence[tuple[str, Kernel]], architectures: Sequence[str]) -> None:
    rows = []
    for budget in BUDGETS:
        found = defaultdict(list)
        for source, kernel in kernels:
            if source == budget.source and re.search(budget.name, kernel.name):
                found[kernel.architecture].append(kernel)
        row = [budget.name]
        for name in architectures:
            registers = max(kernel.registers for kernel in found[name])
            stack = max(kernel.stack_bytes for kernel in found[name])
            fits = registers <= budget.registers or not name.startswith("sm_")
            require(fits, f"{budget.name}, {name}: {registers} registers, over {budget.registers}")
            most = budget.stack_bytes if name.startswith("sm_") else budget.amd_stack_bytes
            require(stack <= most, f"{budget.name}, {name}: {stack} bytes of stack")
            row.append(f"{registers}, {stack}")
        rows.append(row)
    print_table("The most registers, and bytes of stack", ["Kernels", *architectures], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.machine_code", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CAPACITY, default=[*CAPACITY])
    architectures = parser.parse_args().only
    kernels = list(load_kernels(architectures))
    check_resources(kernels, architectures)

    for architecture in architectures:
        cases = []
        for scan in SCANS:
            (kernel,) = (
                k for _, k in kernels if k.architecture == architecture and scan.form in k.name
            )
            flow = Flow(kernel)
            cases += [Case(scan, dtype, kernel, flow) for dtype in DTYPES]
        rows = []
        for case in cases:
            case.check()
            units = [float(case.inner[unit]) for unit in SHOWN_UNITS]
            resources = [case.kernel.registers, case.kernel.stack_bytes, case.resident_threads]
            rows.append([case.scan.name, case.dtype, case.inner.total(), *units, *resources])
        header = ["Scan", "Dtype", "All", *SHOWN_UNITS, "Registers", "Stack", "Resident threads"]
        title = f"{architecture}: the inner loops' instructions for an element"
        print_table(title + (", at most" if cases[0].is_amd else ""), header, rows)

        for card in CARDS:
            if card.architecture == architecture:
                rows = [[c.scan.name, c.dtype, c.traffic, *predict(c, card)] for c in cases]
                header = ["Scan", "Dtype", "Bytes", "Instructions", "float64"]
                header += ["Busiest unit at a copy's speed", "Time over a copy's", "Bandwidth"]
                print_table(f"{card.name}: predicted, with each run's fixed costs", header, rows)

    sys.exit("\nOver budget:\n" + "\n".join(failures) if failures else 0)


if __name__ == "__main__":
    main()
