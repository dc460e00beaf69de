"""How a group comes to be: by name, and on the hosts that are found or declared."""

import contextlib
import ctypes
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

import torch_ext.distributed
from torch_ext.distributed import planner
from torch_ext.distributed.launch import RankError, join, run_ranks
from torch_ext.distributed.runtime.discovery import Inbox, create_files
from torch_ext.distributed.self_check import check_reduce_scatter


def staging_files():
    """The inodes of the files that this rank shares with its hosts, one for each group."""
    with open("/proc/self/maps") as maps:
        return {int(line.split()[4]) for line in maps if "torch_ext_staging" in line}


def hosts_of(files):
    return [files.index(file) for file in files]


def test_import_torch_knows_the_name_without_importing_the_package():
    script = (
        "import sys, torch.distributed as dist\n"
        "assert dist.is_backend_available('torch_ext') and 'torch_ext' not in sys.modules\n"
        # Being registered changes nothing for a job that names Gloo.
        "dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "assert dist.group.WORLD.name() == 'gloo'\n"
        "dist.destroy_process_group()\n"
        "dist.init_process_group('torch_ext', store=dist.HashStore(), rank=0, world_size=1)\n"
        "import torch\n"
        # Neither waited for nor destroyed: the interpreter must still exit cleanly.
        "dist.all_reduce(torch.ones(1 << 22), async_op=True).get_future().then(lambda _: print(1))"
    )
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=loopback, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr


def test_the_self_check_passes():
    timings = check_reduce_scatter()
    assert len(timings) == 3 and all(timing.correct for timing in timings)


def test_ranks_of_one_machine_share_memory_unless_declared_apart():
    assert hosts_of(run_ranks(4, staging_files)) == [0, 0, 0, 0]
    declared = run_ranks(4, staging_files, environment={"TORCH_EXT_TOPOLOGY": "1x2x2"})
    assert hosts_of(declared) == [0, 0, 2, 2]


def test_a_subgroup_within_one_host_of_many_shares_memory():
    def main():
        before = staging_files()
        groups = [dist.new_group([0, 1]), dist.new_group([2, 3]), dist.new_group([1, 2])]
        for group in groups:
            if dist.get_rank(group) >= 0:
                x = torch.ones(2)
                dist.all_reduce(x, group=group)
                assert x.tolist() == [2, 2]
        return staging_files() - before

    files = run_ranks(4, main, environment={"TORCH_EXT_TOPOLOGY": "1x2x2"})
    assert [len(files[rank] & files[rank + 1]) for rank in range(3)] == [1, 0, 1]


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def become_another_user_if(condition):
    # The store's file is opened at every use.
    folder = os.path.dirname(os.environ["TORCH_EXT_STORE"])
    os.chmod(folder, 0o777)
    os.close(os.open(os.environ["TORCH_EXT_STORE"], os.O_CREAT))
    os.chmod(os.environ["TORCH_EXT_STORE"], 0o666)
    # The other user may not be able to import these.
    for module in ("encodings.idna", "torch_ext.distributed.runtime.backend"):
        importlib.import_module(module)

    if condition:
        os.seteuid(65534)
        ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, or /proc/self stays root's.


@needs_root
def test_hosts_are_found_by_who_can_share_memory():
    def main():
        become_another_user_if(int(os.environ["RANK"]) % 2)
        join("torch_ext")
        # The tree pairs rank 0 with rank 2, and so keeps both ones.
        x = torch.tensor([[1e30, 1.0, -1e30, 1.0][dist.get_rank()]])
        dist.all_reduce(x)
        assert x.item() == 2
        return staging_files()

    assert hosts_of(run_ranks(4, main, backend=None)) == [0, 1, 0, 1]


def creation_errors(size, prepare):
    def main():
        prepare(int(os.environ["RANK"]))
        with pytest.raises(ValueError) as error:
            join("torch_ext", 20)
        return str(error.value)

    return run_ranks(size, main, backend=None)


@needs_root
def test_ranks_declared_together_that_cannot_share_memory_all_raise():
    def prepare(rank):
        os.environ["TORCH_EXT_TOPOLOGY"] = "1x1x3"
        become_another_user_if(rank == 2)

    for message in creation_errors(3, prepare):
        assert "puts rank 0 and rank 2 on one host, but they cannot share memory" in message


@pytest.mark.parametrize(
    ("variable", "values", "expected"),
    [
        ("TOPOLOGY", ["1x1x2", "1x2x1"], "rank 0 has 1x1x2, rank 1 has 1x2x1"),
        ("TOPOLOGY", ["1x1x2", ""], "rank 0 has 1x1x2, rank 1 has none"),
        ("TOPOLOGY", ["1x2x2", "1x2x2"], "TORCH_EXT_TOPOLOGY=1x2x2 has 4 ranks, but the job has 2"),
        ("TOPOLOGY", ["1x1x2", "no-such-table.json"], "no-such-table.json"),
        ("ALGORITHM", ["direct", "halving"], "rank 0 has direct, rank 1 has halving"),
        ("ALGORITHM", ["ring", "ring"], "unknown algorithm 'ring'"),
    ],
)
def test_a_bad_setting_on_any_rank_raises_on_all(variable, values, expected):
    def prepare(rank):
        os.environ[f"TORCH_EXT_{variable}"] = values[rank]

    for message in creation_errors(2, prepare):
        assert expected in message


@on_ranks(3)
def test_destroy_and_a_new_init_on_the_same_store(rank, size):
    for _ in range(3):
        dist.destroy_process_group()
        join("torch_ext")
        x = torch.ones(2)
        dist.all_reduce(x)
        assert x.tolist() == [size] * 2


@on_ranks(2, backend="cpu:torch_ext")
def test_the_backend_of_one_device(size):
    x = torch.ones(2)
    dist.all_reduce(x)
    dist.barrier()
    assert x.tolist() == [size] * 2 and len(staging_files()) == 1


@on_ranks(2, backend="cpu:torch_ext,cuda:gloo")
def test_beside_another_backend_for_gpus(size):
    x = torch.ones(2)
    dist.all_reduce(x)
    assert x.tolist() == [size] * 2 and len(staging_files()) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL refuses to start without a GPU")
def test_beside_nccl():
    script = (
        "import torch, torch.distributed as dist\n"
        "name = 'cpu:torch_ext,cuda:nccl'\n"
        "dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)\n"
        "for device in ('cpu', 'cuda'):\n"
        "    x = torch.ones(2, device=device)\n"
        "    dist.all_reduce(x)\n"
        "    assert x.tolist() == [1, 1]\n"
        "dist.destroy_process_group()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("absent", [1, 3])
def test_creation_names_the_rank_that_never_comes(absent):
    def main():
        if dist.get_rank() not in (0, absent):
            with pytest.raises(dist.DistBackendError, match=f"waiting for rank {absent} to create"):
                dist.new_group([1, 2, 3], timeout=timedelta(seconds=0.5))
        dist.barrier()

    run_ranks(4, main)


def raises_at_once_for(dead, create):
    """With a timeout that outlasts the test's."""
    with pytest.raises(dist.DistBackendError, match=f"rank {dead} has died or exited while"):
        create(600)


@pytest.mark.parametrize("dead", [0, 2])
def test_creation_notices_a_rank_that_died_before_it(dead):
    def main():
        if dist.get_rank() == dead:
            os._exit(1)
        raises_at_once_for(dead, lambda seconds: dist.new_group(timeout=timedelta(seconds=seconds)))

    run_ranks(3, main, lost=[dead])


def test_creation_notices_a_rank_that_died_waiting_for_a_late_one():
    def main():
        rank = int(os.environ["RANK"])
        if rank == 1:
            sign_in = dist.PrefixStore.add
            dist.PrefixStore.add = lambda *arguments: (sign_in(*arguments), os._exit(1))
        time.sleep(0.3 * rank)
        raises_at_once_for(1, lambda seconds: join("torch_ext", seconds))

    run_ranks(3, main, backend=None, lost=[1])


def test_other_machines_hear_of_a_death_during_creation():
    def main():
        rank = int(os.environ["RANK"])
        socket.gethostname = lambda: f"machine {rank // 2}"
        if rank == 3:
            planner.plan = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        raises_at_once_for(3, lambda seconds: join("torch_ext", seconds))

    run_ranks(4, main, backend=None, lost=[3])


@on_ranks(2)
def test_a_late_rank_is_not_taken_for_dead(rank):
    time.sleep(0.8 * rank)
    dist.barrier(dist.new_group())


@on_ranks(2)
def test_ctrl_c_interrupts_creation(rank):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            dist.new_group(timeout=timedelta(seconds=20))
        assert time.monotonic() - start < 5
    dist.barrier()


@on_ranks(2)
def test_empty_also_serves_a_rank_outside_the_group():
    assert torch_ext.distributed.empty(2, 3, group=dist.new_group([0])).shape == (2, 3)


@pytest.mark.parametrize("died", ["before it arrived", "after it arrived", "after it finished"])
def test_a_restarted_job_ignores_what_the_last_attempt_left_in_the_store(died, tmp_path):
    def create(seconds):
        store = dist.FileStore(str(tmp_path / "kept, as torchrun's store is"), -1)
        rank, timeout = int(os.environ["RANK"]), timedelta(seconds=seconds)
        dist.init_process_group("torch_ext", store=store, rank=rank, world_size=3, timeout=timeout)

    def first_attempt():
        if os.environ["RANK"] == "1" and died == "before it arrived":
            os._exit(1)
        if os.environ["RANK"] == "1" and died == "after it arrived":
            sign_in = dist.PrefixStore.add
            dist.PrefixStore.add = lambda *arguments: (sign_in(*arguments), os._exit(1))
        with contextlib.suppress(dist.DistBackendError):
            create(1)
        os._exit(1)

    def second_attempt():
        time.sleep(0.7 * (os.environ["RANK"] == "0"))
        create(20)
        x = torch.ones(1)
        dist.all_reduce(x)
        return x.item()

    with pytest.raises(RankError):
        run_ranks(3, first_attempt, backend=None)
    assert run_ranks(3, second_attempt, backend=None) == [3] * 3


@on_ranks("1x2x2", environment={"TORCH_GLOO_LAZY_INIT": "1"}, timeout=30)
def test_gloos_lazy_connections_do_not_hang_a_group(rank, size):
    x = torch.ones(1)
    dist.all_reduce(x)
    dist.destroy_process_group(dist.new_group())
    assert x.item() == size


def test_an_unknown_interface_on_one_host_raises_on_every_rank():
    def main():
        if os.environ["RANK"] == "2":
            os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
        with pytest.raises((OSError, dist.DistBackendError), match="GLOO_SOCKET_IFNAME=nowhere0"):
            join("torch_ext")

    run_ranks(4, main, backend=None, timeout=30, environment={"TORCH_EXT_TOPOLOGY": "1x2x2"})


@needs_root
def test_memory_from_another_users_process_is_refused():
    with contextlib.ExitStack() as cleanup:
        inbox = Inbox(10, cleanup)
        forged, real = create_files(cleanup), create_files(cleanup)
        if (child := os.fork()) == 0:
            try:
                os.setuid(65534)
                inbox.address.send(forged, "secret", 10)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        inbox.address.send(forged, "a guess", 10)
        inbox.address.send(real, "secret", 10)
        assert all(map(os.path.sameopenfile, inbox.receive("secret"), real))
