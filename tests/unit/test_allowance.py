"""Trees of files stand for cgroups here. tests/host/test_memory_limits.py has the kernel's."""

from hostagent import host
from hostagent.allowance import Allowance
from ramet.files import MIB


def make_cgroup(path, limit_mb=None, current_mb=0, **stats_mb):
    path.mkdir(parents=True, exist_ok=True)
    (path / "memory.max").write_text("max\n" if limit_mb is None else f"{limit_mb * MIB}\n")
    (path / "memory.current").write_text(f"{current_mb * MIB}\n")
    (path / "memory.stat").write_text("".join(f"{name} {size * MIB}\n" for name, size in stats_mb.items()))


def test_cache_is_available_under_a_containers_limit_and_tmpfs_is_not(tmp_path):
    make_cgroup(tmp_path, 200, 190, anon=50, file=130, shmem=60, active_file=30, inactive_file=40, slab_reclaimable=10)
    allowance = Allowance(tmp_path, "")
    assert (allowance.total_mb, allowance.available_mb()) == (200, 90)
    make_cgroup(tmp_path, 200, 195, anon=195)
    assert allowance.available_mb() == 5


def test_a_larger_limit_further_up_binds_once_neighbours_have_filled_it(tmp_path):
    make_cgroup(tmp_path / "pods", 300, 280)
    make_cgroup(tmp_path / "pods/ours", 100, 10)
    make_cgroup(tmp_path / "pods/ours/agent", None, 10)
    allowance = Allowance(tmp_path, "pods/ours/agent")
    assert (allowance.total_mb, allowance.available_mb()) == (100, 20)


def test_the_machine_binds_where_there_is_no_limit_or_a_larger_one(tmp_path):
    machine_mb = host.memory_mb("MemTotal")
    make_cgroup(tmp_path / "roomy", 4 * machine_mb)
    make_cgroup(tmp_path / "free")
    for cgroup in ("roomy", "free", "absent", ""):
        allowance = Allowance(tmp_path, cgroup)
        assert allowance.total_mb == machine_mb
        assert 0 < allowance.available_mb() < machine_mb
