"""Imports one module as soon as the program has imported another, and no sooner."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def import_after(trigger: str, follower: str) -> None:
    if trigger in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, follower))


class _Watcher:
    """Lets the usual finders find the trigger, and adds one step to its loading."""

    def __init__(self, trigger: str, follower: str) -> None:
        self._trigger = trigger
        self._follower = follower
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._trigger or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_follow(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._trigger:  # Some loaders serve many modules.
                importlib.import_module(self._follower)

        spec.loader.exec_module = execute_and_follow  # type: ignore[method-assign]
        return spec
