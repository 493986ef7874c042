"""A private network between testbed VMs. One VM's QEMU is its hub, and the others plug in through Unix sockets."""

from collections.abc import Sequence
from ipaddress import IPv4Address

from tests.testbed.machine import Machine


class Lan:
    def __init__(self, hub: Machine, others: Sequence[Machine]) -> None:
        self.hub, self.others = hub, others

    def _socket(self, machine: Machine) -> str:
        return f"addr.type=unix,addr.path={self.hub.directory / f'lan-{self.others.index(machine)}'}"

    def devices(self, machine: Machine, address: str) -> list[str]:
        """QEMU's options for a second network card. The hub must boot first, and the others may come and go."""
        if machine is self.hub:
            backends = ["hubport,id=lan,hubid=1"]
            for index, other in enumerate(self.others):
                backends.append(f"stream,id=cable{index},server=on,{self._socket(other)}")
                backends.append(f"hubport,id=port{index},hubid=1,netdev=cable{index}")
        else:
            backends = [f"stream,id=lan,server=off,{self._socket(machine)}"]
        card = f"virtio-net-pci,netdev=lan,romfile=,mac=52:54:{IPv4Address(address).packed.hex(':')}"
        return [*(word for backend in backends for word in ("-netdev", backend)), "-device", card]

    @staticmethod
    def configure(machine: Machine, address: str) -> None:
        settings = rf"[Match]\nName=eth1\n[Link]\nMTUBytes=9000\n[Network]\nAddress={address}/24\n"
        machine.run(
            f"printf '{settings}' >/etc/systemd/network/eth1.network; networkctl reload\n"
            f"until ip address show eth1 | grep 'inet {address}/'; do sleep 1; done"
        )
