"""Writes schedule.py's constants and enums as a C++ header. Run it after changing one.

The header is kept in the repository so that the backend's C++ compiles without Python.
"""

import typing
from pathlib import Path

from torch_ext.distributed import schedule

HEADER = Path(__file__).parents[2] / "csrc/comm/schedule/constants.h"


def header_text():
    def camel(name):
        return name.title().replace("_", "")

    actions = [kind.__name__ for kind in typing.get_args(schedule.Step)]
    enums = {"Action": actions}
    lines = []
    for kind in (schedule.Collective, schedule.Buffer):
        assert list(kind) == list(range(len(kind))), "C++ numbers the members from zero"
        enums[kind.__name__] = [camel(member.name) for member in kind]
    for name, value in vars(schedule).items():
        if name.isupper() and isinstance(value, int):
            lines.append(f"constexpr int64_t k{camel(name)} = {value};")
    lines.append(f"constexpr int kCollectiveCount = {len(schedule.Collective)};\n")
    for name, members in enums.items():
        lines.append(f"enum class {name} : uint8_t {{ {', '.join(members)} }};")
    names = ", ".join(f'"{action}"' for action in actions)
    lines.append(f"\nconstexpr const char* kActionNames[] = {{{names}}};")
    return TEMPLATE.format("\n".join(lines))


TEMPLATE = """\
// Written by tests/schedules/cpp_constants.py from torch_ext/distributed/schedule.py, which says
// what these mean. Edit that file, and not this one.
// clang-format off
#pragma once

#include <cstdint>

namespace torch_ext::comm {{

{}

}}  // namespace torch_ext::comm
"""

if __name__ == "__main__":
    HEADER.write_text(header_text())
