"""Decides whether one more sandbox fits on this host."""

from hostagent.allowance import Allowance
from ramet.config import Settings
from ramet.errors import NoCapacity
from ramet.tasks import Lease
from ramet.wire import Resources

# What a sandbox takes from the host soon after it starts, before the kernel's figures show it.
STARTING_COST_MB = 48
# More sandboxes grow faster, so by default the reserve is a share of the host.
RESERVED_SHARE, LEAST_RESERVE_MB = 1 / 32, 256


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._allowance = settings, Allowance.of_vms(settings)
        self.total_mb = self._allowance.total_mb
        self.promisable_mb = int(self.total_mb * settings.memory_overcommit)
        given_mb, usual_mb = settings.memory_reserve_mb, max(LEAST_RESERVE_MB, int(self.total_mb * RESERVED_SHARE))
        self._reserve_mb = usual_mb if given_mb is None else given_mb
        self.sandbox_count = self.promised_mb = 0

    def short_mb(self) -> int:
        """Above zero from twice the reserve down, so that memory is taken back before any start is refused."""
        return 2 * self._reserve_mb - self._allowance.available_mb()

    def spare_mb(self) -> int:
        """What is left once the reserve and one more start are taken off. Below zero, the next start is refused."""
        return self._allowance.available_mb() - self._reserve_mb - STARTING_COST_MB

    def admit(self, resources: Resources, others_starting: int) -> Lease:
        settings, size_mb, limit_mb = self._settings, resources.memory_mb, self.promisable_mb
        spare_mb = self._allowance.available_mb() - others_starting * STARTING_COST_MB
        if self.sandbox_count >= settings.max_sandboxes:
            raise NoCapacity(
                f"The host runs {self.sandbox_count} sandboxes, which is RAMET_MAX_SANDBOXES. Kill or pause some."
            )
        if size_mb > self.total_mb:
            raise NoCapacity(f"The host has {self.total_mb} MiB of memory, less than the {size_mb} MiB asked for.")
        if self.promised_mb + size_mb > limit_mb:
            raise NoCapacity(
                f"The host has no memory left: sandboxes were promised {self.promised_mb} MiB of the {limit_mb} that "
                f"RAMET_MEMORY_OVERCOMMIT allows, and this one needs {size_mb}. Kill or pause some."
            )
        if spare_mb < self._reserve_mb + STARTING_COST_MB:
            raise NoCapacity(
                f"The host has no memory left: {max(spare_mb, 0)} MiB are available, and RAMET_MEMORY_RESERVE_MB keeps "
                f"{self._reserve_mb} for running sandboxes. Kill or pause some."
            )
        return self.count(resources)

    def count(self, resources: Resources) -> Lease:
        """For a sandbox that runs here, whether it fits or not."""
        size_mb = resources.memory_mb
        self.sandbox_count += 1
        self.promised_mb += size_mb

        def leave() -> None:
            self.sandbox_count -= 1
            self.promised_mb -= size_mb

        return Lease(leave)
