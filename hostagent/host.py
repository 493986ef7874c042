"""Facts about the machine that the agent runs on."""

from functools import cache
from pathlib import Path

from ramet.errors import SetupError


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


@cache
def _first_cpu() -> dict[str, str]:
    return _fields(Path("/proc/cpuinfo").read_text().split("\n\n")[0])


def cpu_flags() -> set[str]:
    return set(_first_cpu().get("flags", "").split())


def cpu_model() -> str:
    cpu = _first_cpu()
    if "CPU part" in cpu:
        return f"Arm (implementer {cpu.get('CPU implementer')}, part {cpu['CPU part']})"
    return f"{cpu.get('model name', 'unknown')} (family {cpu.get('cpu family')}, model {cpu.get('model')})"


def tsc_khz() -> int:
    """On x86 Linux derives BogoMIPS from the TSC, at twice its frequency. "cpu MHz" moves with the load."""
    try:
        return round(float(_first_cpu()["bogomips"]) * 500)
    except (KeyError, ValueError):
        raise SetupError("/proc/cpuinfo has no bogomips, which an emulated guest needs to keep time.") from None


def memory_mb(field: str) -> int:
    """`field` is a line of /proc/meminfo, such as MemAvailable."""
    return int(Path("/proc/meminfo").read_text().partition(f"{field}:")[2].split(maxsplit=1)[0]) // 1024


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
