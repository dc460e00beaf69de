"""Calls a function as soon as the program has imported a module, and no sooner."""

import logging
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, step: Callable[[], None]) -> None:
    """If `step` fails, that is logged. It never makes the import fail."""
    watcher = _Watcher(name, step)
    if name in sys.modules:
        watcher.run_step()
    else:
        sys.meta_path.insert(0, watcher)


class _Watcher:
    """Lets the finders after it find the module, and adds the step to its loading."""

    def __init__(self, name: str, step: Callable[[], None]) -> None:
        self._name, self._step = name, step

    def run_step(self) -> None:
        try:
            self._step()
        except Exception as error:  # A warning could be set to raise.
            logging.getLogger("torch_ext").warning(
                "torch_ext cannot work with this torch's %s: %r", self._name, error
            )

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_with_step(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # Some loaders serve many modules.
                self.run_step()

        spec.loader.exec_module = execute_with_step  # type: ignore[method-assign]
        return spec
