"""Opens the network that the settings name."""

import structlog

from hostagent.network.base import Network, NoNetwork
from hostagent.network.plan import Plan
from hostagent.network.rootless import RootlessNetwork
from hostagent.network.slirp import SlirpUplink
from hostagent.network.veth import VethNetwork
from ramet.config import Settings
from ramet.errors import RametError, SetupError

log = structlog.get_logger(__name__)


async def open_network(settings: Settings) -> Network:
    """Return a network that is known to work. If there can be none, "auto" gives a NoNetwork that says why."""
    plan = Plan.from_settings(settings)
    if settings.uplink == "none":
        return NoNetwork("turned off in the configuration")
    try:
        if settings.uplink == "veth":
            return await VethNetwork.open(plan)
        return await RootlessNetwork.open(plan, SlirpUplink())
    except RametError as error:
        reason = str(error).removesuffix(".")
        if settings.uplink != "auto":
            raise SetupError(f"Cannot give sandboxes a network: {reason}.") from error
        log.warning("sandboxes will have no network", reason=reason)
        return NoNetwork(reason)
