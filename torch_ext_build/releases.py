"""The releases of torch that torch_ext supports."""

Release = tuple[int, int]

OLDEST_FOR_OPS = (2, 5)
OLDEST = (2, 11)
NEWEST = (2, 16)


def release(version: str) -> Release:
    """A vendor's 2.11.0a0+abc counts as 2.11."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def _name(release: Release) -> str:
    return ".".join(map(str, release))


SUPPORTED = (
    f"torch_ext supports torch {_name(OLDEST)} to {_name(NEWEST)}, "
    f"and its ops alone from {_name(OLDEST_FOR_OPS)}"
)

# What a build asks for where there is no torch. An installer takes the newest that it can.
REQUIREMENT = f"torch>={_name(OLDEST_FOR_OPS)},<{NEWEST[0]}.{NEWEST[1] + 1}"
