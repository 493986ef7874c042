"""The driver's requests against Firecracker's API, which refuses any field that it does not know."""

import os
import tarfile
from pathlib import Path

import pytest
import yaml

from hostagent.engines.firecracker import releases, requests
from hostagent.engines.firecracker.engine import FirecrackerEngine
from hostagent.engines.firecracker.requests import Limits
from hostagent.snapshots.manifest import HostClass
from ramet.errors import SetupError
from ramet.wire import Resources

# What Firecracker 1.17's API specification says of the routes that Ramet uses. A required field has a "!", and a set
# holds the values of an enumeration. The last test here checks this table against a release's own specification.
BUCKET = {"size!": int, "refill_time!": int, "one_time_burst": int}
LIMITER = {"bandwidth": BUCKET, "ops": BUCKET}
LIMITERS = {"rx_rate_limiter": LIMITER, "tx_rate_limiter": LIMITER}
DOCUMENTED = {
    "GET /": None,
    "PUT /serial": {"rate_limiter": BUCKET},
    "PUT /machine-config": {"vcpu_count!": int, "mem_size_mib!": int, "track_dirty_pages": bool},
    "PUT /boot-source": {"kernel_image_path!": str, "initrd_path": str, "boot_args": str},
    "PUT /drives/{drive_id}": {
        "drive_id!": str,
        "is_root_device!": bool,
        "path_on_host": str,
        "is_read_only": bool,
        "rate_limiter": LIMITER,
    },
    "PATCH /drives/{drive_id}": {"drive_id!": str, "path_on_host": str, "rate_limiter": LIMITER},
    "PUT /network-interfaces/{iface_id}": {"iface_id!": str, "host_dev_name!": str, "guest_mac": str, **LIMITERS},
    "PATCH /network-interfaces/{iface_id}": {"iface_id!": str, **LIMITERS},
    "PUT /vsock": {"guest_cid!": int, "uds_path!": str},
    "PUT /entropy": {"rate_limiter": LIMITER},
    "PUT /balloon": {"amount_mib!": int, "deflate_on_oom!": bool, "free_page_reporting": bool},
    "PUT /actions": {"action_type!": {"InstanceStart"}},
    "PATCH /vm": {"state!": {"Paused", "Resumed"}},
    "PUT /snapshot/create": {"snapshot_path!": str, "mem_file_path!": str, "snapshot_type": {"Full", "Diff"}},
    "PUT /snapshot/load": {
        "snapshot_path!": str,
        "track_dirty_pages": bool,
        "resume_vm": bool,
        "mem_backend": {"backend_type!": {"File", "Uffd"}, "backend_path!": str},
    },
}
LIMITS = Limits(disk_mb_per_s=100, disk_iops=2000, network_mb_per_s=10)
EVERY_REQUEST = [
    *(value for value in vars(requests).values() if isinstance(value, requests.Request)),
    *requests.boot(Resources(cpu_count=2, memory_mb=512, disk_mb=1024), LIMITS),
    *requests.restore(LIMITS),
    *(requests.save(full=full, can_skip_sync=False) for full in (True, False)),
]


def check(value, shape):
    if isinstance(shape, dict):
        fields = {name.rstrip("!"): inner for name, inner in shape.items()}
        assert {name[:-1] for name in shape if name.endswith("!")} <= set(value) <= set(fields)
        for name, inner in value.items():
            check(inner, fields[name])
    elif isinstance(shape, set):
        assert value in shape
    else:
        assert type(value) is (shape or type(None))


@pytest.mark.parametrize("sent", EVERY_REQUEST, ids=lambda sent: f"{sent.method} {sent.path}")
def test_a_request_is_as_documented(sent):
    """An id in a path must be the one in the body."""
    path = sent.path
    for key in {"drive_id", "iface_id"} & set(sent.body or ()):
        path = path.replace(f"/{sent.body[key]}", f"/{{{key}}}")
    check(sent.body, DOCUMENTED[f"{sent.method} {path}"])


def install(root, version, state_format, jailer_version=None):
    """Programs that only know their versions."""
    (root / version).mkdir()
    for name, banner in [
        ("firecracker", f"Firecracker v{version}"),
        ("jailer", f"Jailer v{jailer_version or version}"),
    ]:
        script = f'#!/bin/sh\nif [ "$1" = --version ]; then echo {banner}; else echo v{state_format}; fi\n'
        (root / version / name).write_text(script)
        (root / version / name).chmod(0o755)


async def test_a_newer_field_goes_only_to_a_release_that_has_it(tmp_path):
    for version in ("1.16.1", "1.17.0-dev", "1.17.0", "1.100.0"):
        install(tmp_path, version, "11.0.0")
    sent = {
        release.version: requests.save(full=False, can_skip_sync=release.can_skip_sync).body.get("sync_snapshot_files")
        for release in await releases.installed(tmp_path)
    }
    assert list(sent.items()) == [("1.100.0", False), ("1.17.0", False), ("1.17.0-dev", None)]


async def test_an_unusable_installation_is_named(tmp_path):
    with pytest.raises(SetupError, match="found none"):
        await releases.installed(tmp_path)
    install(tmp_path, "1.16.1", "10.0.0")
    with pytest.raises(SetupError, match=r"1\.17 or later .* found only 1\.16\.1"):
        await releases.installed(tmp_path)
    install(tmp_path, "1.18.0", "12.0.0", jailer_version="1.17.0")
    with pytest.raises(SetupError, match=r"Firecracker 1\.18\.0 but jailer 1\.17\.0"):
        await releases.installed(tmp_path)


async def test_a_snapshot_goes_to_the_newest_release_that_reads_it_or_is_told_why_not(tmp_path):
    for version, state_format in [("1.17.0", "11.0.0"), ("1.17.1", "11.0.0"), ("1.18.0", "12.0.0")]:
        install(tmp_path, version, state_format)
    engine = FirecrackerEngine(await releases.installed(tmp_path), tmp_path / "jails", 700_000, Limits())
    facts = {"architecture": "x86_64", "cpu_model": "A", "host_kernel": "6.1.0-30", "guest_kernel": "", "guestd": ""}
    here = HostClass(engine=engine.identity, **facts)
    older = engine.identity.model_copy(update={"version": "1.17.0", "state_format": "11.0.0"})

    def obstacle(**changes):
        return engine.obstacle(here.model_copy(update=changes), here)

    assert (obstacle(engine=older, host_kernel="6.1.0-29"), engine.successor(older).version) == (None, "1.17.1")
    assert "needs Firecracker 1.17.0" in obstacle(engine=older.model_copy(update={"state_format": "10.0.0"}))
    assert obstacle(cpu_model="B") == "its CPU was B and this host's is A"
    assert obstacle(host_kernel="5.10.1") == "its host kernel series was 5.10 and this host's is 6.1"
    assert "its engine was qemu" in obstacle(engine=older.model_copy(update={"name": "qemu"}))


def test_the_table_agrees_with_a_releases_own_specification():
    directory = os.environ.get("RAMET_TEST_ARTIFACTS")
    archives = sorted(Path(directory).glob("firecracker-*.tgz")) if directory else []
    if not archives:
        pytest.skip("RAMET_TEST_ARTIFACTS names no directory with a Firecracker release")
    with tarfile.open(archives[-1]) as archive:
        (member,) = (name for name in archive.getnames() if "/firecracker_spec-" in name)
        specification = yaml.safe_load(archive.extractfile(member))

    def agree(shape, schema):
        if "$ref" in schema:
            schema = specification["definitions"][schema["$ref"].rpartition("/")[2]]
        if isinstance(shape, dict):
            assert {name[:-1] for name in shape if name.endswith("!")} == set(schema.get("required", ()))
            for name, inner in shape.items():
                agree(inner, schema["properties"][name.rstrip("!")])
        elif isinstance(shape, set):
            assert shape <= set(schema["enum"])
        else:
            assert schema["type"] == {int: "integer", str: "string", bool: "boolean"}[shape]

    for route, shape in DOCUMENTED.items():
        method, path = route.split()
        operation = specification["paths"][path][method.lower()]
        bodies = [parameter["schema"] for parameter in operation.get("parameters", ()) if parameter["in"] == "body"]
        assert len(bodies) == (shape is not None)
        for body in bodies:
            agree(shape, body)
