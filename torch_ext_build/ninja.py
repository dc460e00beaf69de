"""Runs a list of commands through ninja: in parallel, and only those that are out of date."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_ext_build import BuildError


@dataclass(frozen=True)
class Step:
    output: Path
    inputs: Sequence[Path]
    command: Sequence[str]
    depfile: Path | None = None


def compile_step(compiler: Sequence[str], source: Path, output: Path) -> Step:
    """Compiles one source, and again whenever a header that it includes changes."""
    depfile = output.with_suffix(".d")
    command = [*compiler, "-MMD", "-MF", str(depfile), "-c", str(source), "-o", str(output)]
    return Step(output, [source], command, depfile)


def find() -> str:
    """The program. pip puts it beside Python, which is on the PATH only once activated."""
    if program := shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent):
        return program
    raise BuildError("building needs ninja, which was not found; run: pip install ninja")


def _escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def run(steps: Sequence[Step], folder: Path) -> None:
    """Brings every step's output up to date, keeping ninja's own files in `folder`."""
    lines = [f"builddir = {_escape(folder)}", "rule run", "  command = $line"]
    for step in steps:
        lines += [
            f"build {_escape(step.output)}: run {' '.join(map(_escape, step.inputs))}",
            f"  line = {shlex.join(step.command).replace('$', '$$')}",
            f"  description = {_escape(step.output.relative_to(folder))}",
        ]
        if step.depfile:
            lines += [f"  depfile = {_escape(step.depfile)}", "  deps = gcc"]
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / "build.ninja"
    manifest.write_text("\n".join(lines) + "\n", encoding="utf-8")

    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if subprocess.run([find(), "-f", manifest, "-j", jobs]).returncode:
        raise BuildError("the build failed; the compiler's messages are above")
