"""Declared topologies: `PODSxHOSTSxRANKS`, or a rank table in JSON."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_ext.distributed.topology import Topology, TopologyError, check_size

# The largest topology, with every address that real tables carry, takes about 1 MiB.
MAX_TABLE_BYTES = 32 << 20

_SHAPE = re.compile(r"([0-9]{1,18})\s*x\s*([0-9]{1,18})\s*x\s*([0-9]{1,18})", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"[0-9]{1,18}(\.0*)?")


def read_topology(declaration: str) -> Topology:
    """The topology that `TORCH_EXT_TOPOLOGY` or `--topology` declares: a shape, or a path."""
    if shape := _SHAPE.fullmatch(declaration.strip()):
        return Topology.even(*map(int, shape.groups()))
    path = os.path.expanduser(declaration)
    if not os.path.exists(path):
        raise TopologyError(
            f"topology {declaration!r} is neither PODSxHOSTSxRANKS, such as 1x4x16, "
            "nor the path of a rank table"
        )
    return read_rank_table(path)


def read_rank_table(path: str | os.PathLike[str]) -> Topology:
    try:
        return _parse_table(_Entry(_load_json(path), ""))
    except TopologyError as error:
        raise TopologyError(f"rank table {path}: {error}") from None


def _load_json(path: str | os.PathLike[str]) -> object:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise TopologyError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_TABLE_BYTES:
        raise TopologyError(f"larger than {MAX_TABLE_BYTES >> 20} MiB")
    try:
        return json.loads(content, object_pairs_hook=_without_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise TopologyError(f"not valid JSON: {error}") from None


def _without_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    # json keeps the last value, which would silently drop a pasted-in list of devices.
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"an object has the key {key!r} twice")
        result[key] = value
    return result


@dataclass(frozen=True)
class _Entry:
    """A JSON value that knows its place in the table, so that every error can name it."""

    value: object
    place: str

    def error(self, problem: str) -> TopologyError:
        return TopologyError(f"{self.place or 'the top level'} {problem}")

    def unexpected(self, expected: str) -> TopologyError:
        kinds: dict[type, str] = {dict: "an object", list: "a list"}
        found = kinds.get(type(self.value)) or json.dumps(self.value)[:60]
        return self.error(f"is {found}; expected {expected}")

    def get(self, key: str) -> _Entry | None:
        if not isinstance(self.value, dict):
            raise self.unexpected("an object")
        if self.value.get(key) is None:
            return None
        return _Entry(self.value[key], f"{self.place}.{key}".lstrip("."))

    def __getitem__(self, key: str) -> _Entry:
        entry = self.get(key)
        if entry is None:
            raise self.error(f'has no "{key}"')
        return entry

    def __len__(self) -> int:
        return len(self._elements())

    def __iter__(self) -> Iterator[_Entry]:
        for index, value in enumerate(self._elements()):
            yield _Entry(value, f"{self.place}[{index}]")

    def _elements(self) -> list[object]:
        if not isinstance(self.value, list):
            raise self.unexpected("a list")
        return self.value

    def text(self) -> str:
        if isinstance(self.value, bool) or not isinstance(self.value, str | int | float):
            raise self.unexpected("a string or a number")
        return str(self.value).strip()

    def whole_number(self) -> int:
        if not _WHOLE_NUMBER.fullmatch(self.text()):
            raise self.unexpected("a whole number")
        return int(self.text().partition(".")[0])


def _parse_table(table: _Entry) -> Topology:
    if table["status"].text().lower() != "completed":
        raise table["status"].unexpected('"completed"')
    if table.get("server_list") is None and table.get("group_list") is not None:
        return _parse_groups(table)
    return _parse_servers(table)


def _parse_groups(table: _Entry) -> Topology:
    """The oldest form, which has no version and no pods. Each instance is one rank."""
    groups = _counted(table, "group_list", table.get("group_count"))
    lists = [_counted(group, "instance_list", group.get("instance_count")) for group in groups]
    check_size(sum(map(len, lists)))
    ranks = [(each["server_id"].text(), each) for instances in lists for each in instances]
    return Topology.from_labels([("", name) for name in _servers_of_ranks(ranks)])


def _parse_servers(table: _Entry) -> Topology:
    version = {"1": "1.0", "1.0": "1.0", "1.2": "1.2"}.get(table["version"].text())
    if version is None:
        raise table["version"].unexpected('"1.0" or "1.2"')

    count = table["server_count"] if version == "1.0" else table.get("server_count")
    server_list = _counted(table, "server_list", count)
    check_size(sum(len(server["device"]) for server in server_list))
    servers = _by_id(server_list, "server_id")
    for server in servers.values():
        if not server["device"]:
            raise server["device"].error("is empty")

    pod_list = table.get("super_pod_list")
    if pod_list and version == "1.0":
        raise pod_list.error('needs "version": "1.2"')
    pod_of = _pods_of_servers(pod_list, servers) if pod_list else dict.fromkeys(servers, "")
    ranks = [(name, device) for name, server in servers.items() for device in server["device"]]
    return Topology.from_labels([(pod_of[name], name) for name in _servers_of_ranks(ranks)])


def _counted(parent: _Entry, key: str, count: _Entry | None) -> _Entry:
    entries = parent[key]
    if count is not None and count.whole_number() != len(entries):
        raise count.error(f"is {count.whole_number()}, but {key} has {len(entries)}")
    return entries


def _by_id(entries: _Entry, key: str) -> dict[str, _Entry]:
    found: dict[str, _Entry] = {}
    for entry in entries:
        name = entry[key].text()
        if name in found:
            raise entry.error(f'repeats {key} "{name}" of {found[name].place}')
        found[name] = entry
    return found


def _servers_of_ranks(ranks: Sequence[tuple[str, _Entry]]) -> list[str]:
    """Takes a server's name and an entry with a `rank_id` for each rank, in any order."""
    devices: dict[int, tuple[str, _Entry]] = {}
    for name, device in ranks:
        rank = device["rank_id"].whole_number()
        if rank in devices:
            raise device.error(f"repeats rank {rank} of {devices[rank][1].place}")
        devices[rank] = name, device
    if (highest := max(devices)) >= (size := len(ranks)):
        missing = min(set(range(size)) - devices.keys())
        raise devices[highest][1].error(
            f"has rank {highest}, but rank {missing} is missing: "
            f"{size} ranks run from 0 to {size - 1}"
        )
    return [devices[rank][0] for rank in range(size)]


def _pods_of_servers(pod_list: _Entry, servers: dict[str, _Entry]) -> dict[str, str]:
    pod_of: dict[str, str] = {}
    for pod in _by_id(pod_list, "super_pod_id").values():
        for name, member in _by_id(pod["server_list"], "server_id").items():
            if name not in servers:
                raise member.error(f'names server "{name}", which is not in server_list')
            if name in pod_of:
                raise member.error(f'names server "{name}", which is in {pod_of[name]} already')
            pod_of[name] = pod.place
    for name, server in servers.items():
        if name not in pod_of:
            raise server.error(f'(server "{name}") is in no pod of super_pod_list')
    return pod_of
