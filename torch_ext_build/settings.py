"""Reads environment variables, in the forms that the build's settings take."""

import os
import re
import shlex
from pathlib import Path


def words(variable: str) -> list[str]:
    """A command or flags, quoted as for a shell."""
    return shlex.split(os.environ.get(variable, ""))


def split_list(text: str) -> list[str]:
    return re.findall(r"[^,;\s]+", text)


def items(variable: str) -> list[str]:
    """A list, with commas, semicolons or spaces between its items."""
    return split_list(os.environ.get(variable, ""))


def first_path(*variables: str) -> Path | None:
    """The path in the first of these that has one."""
    return next((Path(value) for name in variables if (value := os.environ.get(name))), None)
