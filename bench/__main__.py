"""Times torch_ext beside its peers, and writes the results as JSON and as a chart."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import bench
from bench.harness import Result, Settings
from bench.report import describe, draw_charts, summary
from torch_ext._machine import describe_machine


def find_suites() -> dict[str, Callable[[Settings], Iterator[Result]]]:
    names = [m.name for m in pkgutil.iter_modules(bench.__path__) if not m.name.startswith("_")]
    modules = {name: importlib.import_module(f"bench.{name}") for name in names}
    return {name: module.run for name, module in modules.items() if hasattr(module, "run")}


def main() -> None:
    suites = find_suites()
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"among {', '.join(suites)}; default all")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default fresh")
    parser.add_argument("--quick", action="store_true", help="fewer cases; nothing compiled")
    parser.add_argument("--only", default="", metavar="TEXT", help="groups with TEXT in their name")
    parser.add_argument("--tiny", action="store_true", help="sizes that only test the benchmark")
    parser.add_argument("--device", default="cuda", help="of the gpu suite; cpu rehearses it")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="FOLDER")
    arguments = parser.parse_args()
    if unknown := set(arguments.suite) - set(suites):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")

    torch.set_num_threads(arguments.threads)
    settings = Settings(
        arguments.seed, arguments.quick, arguments.only, arguments.tiny, arguments.device
    )
    title = f"{describe_machine()}, seed {settings.seed}"
    print(title, flush=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for name in arguments.suite or suites:
        with settings.case(f"the rest of the {name} suite"):
            for result in suites[name](settings):
                results.append(result)
                print(f"[{name} {len(results)}] {describe(result)}", flush=True)
        # Written after each suite, so that an interrupted run keeps what it finished.
        rows = [dataclasses.asdict(result) for result in results]
        record = {"machine": title, "results": rows, "failures": settings.failures}
        (arguments.output / "results.json").write_text(json.dumps(record, indent=1))

    print(f"\n{summary(results)}\n")
    draw_charts(results, title, arguments.output)
    print(f"Results are in {arguments.output}", flush=True)
    if settings.failures:
        sys.exit("\n  ".join([f"With seed {settings.seed}, these failed:", *settings.failures]))


if __name__ == "__main__":
    main()
