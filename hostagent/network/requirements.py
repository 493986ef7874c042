"""What networking needs of a machine, and the sentence that says how to mend each lack.

The sentences have no full stop, since they also stand in brackets in a network's description.
"""

import errno
from pathlib import Path

from ramet.errors import SetupError

# A setting, the value at which it forbids a user namespace (or all privileges in one), and a value that allows it.
_NAMESPACE_SWITCHES = (
    ("user.max_user_namespaces", "0", "65536"),
    ("user.max_net_namespaces", "0", "65536"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)


def namespaces_forbidden(error: OSError, settings: Path = Path("/proc/sys")) -> SetupError:
    for name, forbidding, allowing in _NAMESPACE_SWITCHES:
        try:
            value = (settings / name.replace(".", "/")).read_text().strip()
        except OSError:
            continue  # Two of the switches are patches that only some distributions carry.
        if value == forbidding:
            return SetupError(f"{name}={value} forbids the namespaces needed; run `sudo sysctl -w {name}={allowing}`")
    if error.errno == errno.ENOSPC:
        return SetupError(
            "this user may have no more namespaces; "
            "run `sudo sysctl -w user.max_user_namespaces=65536 user.max_net_namespaces=65536`"
        )
    return SetupError(
        f"user namespaces are forbidden ({error.strerror}); "
        "in a container, start it with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`"
    )


def settings_locked(error: OSError) -> SetupError:
    return SetupError(
        f"{error.filename} cannot be written in a private namespace ({error.strerror}); "
        "in a container, start it with `--security-opt systempaths=unconfined`"
    )


def tun_unavailable(error: OSError) -> SetupError:
    if error.errno == errno.EACCES:
        cure = "run `sudo chmod 0666 /dev/net/tun`"
    else:
        cure = "run `sudo modprobe tun`, or start a container with `--device /dev/net/tun`"
    return SetupError(f"/dev/net/tun cannot be opened ({error.strerror}); {cure}")


def not_root() -> SetupError:
    return SetupError("RAMET_UPLINK=veth needs root; run as root, or use RAMET_UPLINK=slirp4netns")


def not_forwarding() -> SetupError:
    return SetupError("the host does not forward packets; run `sudo sysctl -w net.ipv4.ip_forward=1`")


def veth_unavailable() -> SetupError:
    return SetupError("the kernel has no veth devices; run `sudo modprobe veth`")


def nftables_unavailable(complaint: str) -> SetupError:
    return SetupError(
        f"the kernel's nf_tables did not take the firewall ({complaint}); "
        "run `sudo modprobe -a nf_tables nft_ct nft_chain_nat nft_nat nft_masq nft_redir nft_reject_ipv4 "
        "nft_reject_inet nft_fib_inet nft_socket nft_limit nft_connlimit`"
    )
