"""Builds torch_ext._C. Runs at build time only, and is not installed."""


class BuildError(SystemExit):
    """A fault in the build's settings or tools. It ends the build without a traceback."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"error: torch_ext: {cause}")
        self.cause = cause
