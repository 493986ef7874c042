"""A real, unprivileged sshd on loopback, which stands for every machine of an inventory.

It has an /etc of its own, in a mount namespace. The programs that need a booted system and root are doubles, which read
their answers from files in the directory of the machine that was called: 127.0.0.N is the machine `mN`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.provisioning.programs import UNPACKED, program
from tests.server import eventually, free_port

MACHINES = ("m1", "m2", "m3")
SUDO_PASSWORD = "let me in"
_ENTER = 'mount --bind "$0" /etc && exec unshare --user --map-user=1000 --map-group=1000 "$@"'
_SHELL = """#!/bin/sh
set -- "$1" "$2" $SSH_CONNECTION
export MACHINE="{directory}/m${{5##*.}}" PATH="{directory}/bin:/usr/bin:/bin"
exec /bin/sh "$1" "$2"
"""
_ANSWER = """#!/bin/sh
name=${0##*/}
echo "$name $*" >>"$MACHINE/calls"
test ! -e "$MACHINE/$name" || . "$MACHINE/$name"
"""
_SUDO = f"""#!/bin/sh
if test -e "$MACHINE/asks-for-password"; then
    test "$1" = -S || {{ echo "sudo: a password is required" >&2; exit 1; }}
    read -r given; test "$given" = "{SUDO_PASSWORD}" || {{ echo "sudo: 1 incorrect password attempt" >&2; exit 1; }}
fi
while test "$1" != --; do shift; done
shift
SUDO_USER=admin exec "$@"
"""


def new_key(path, kind="ed25519"):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", path], check=True)
    return " ".join(Path(f"{path}.pub").read_text().split()[:2])


def _script(path, text):
    path.write_text(text)
    path.chmod(0o755)


class Sshd:
    def __init__(self, directory):
        self.directory, self.port, self.etc = directory, free_port(), directory / "etc"
        self.login_key, self.known_hosts = directory / "login-key", directory / "known hosts"
        self.host_keys = {kind: new_key(directory / f"host-{kind}", kind) for kind in ("ed25519", "ecdsa")}
        (directory / "authorized_keys").write_text(new_key(self.login_key))
        # Not the type that a client prefers.
        self.known_hosts.write_text(f"[127.0.0.*]:{self.port} {self.host_keys['ecdsa']}\n")
        for name in ("etc/ramet/secrets", "bin", *MACHINES):
            (directory / name).mkdir(parents=True)
        (self.etc / "passwd").write_text(f"admin:*:1000:1000::{directory}:{directory}/shell\n")
        (self.etc / "group").write_text("admin:x:1000:\n")
        _script(directory / "shell", _SHELL.format(directory=directory))
        _script(directory / "bin/sudo", _SUDO)
        for name in ("systemctl", "journalctl", "ramet", "df", "nft"):
            _script(directory / "bin" / name, _ANSWER)

    def __enter__(self):
        if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode != 0:
            pytest.skip("user namespaces are forbidden here")
        sshd = program("sshd", "openssh-server")
        options = [
            *(f"ListenAddress 127.0.0.{name[1:]}:{self.port}" for name in MACHINES),
            *(f"HostKey {self.directory}/host-{kind}" for kind in self.host_keys),
            f"AuthorizedKeysFile {self.directory}/authorized_keys",
            *("PidFile none", "StrictModes no", "UsePAM no", "PasswordAuthentication no", "MaxStartups 100"),
            *("KbdInteractiveAuthentication no", f"PermitOpen 127.0.0.2:{self.port}"),
            # As on a hardened server.
            "KexAlgorithms curve25519-sha256",
        ]
        # From OpenSSH 9.8 on, sshd is several programs.
        helpers = {name: UNPACKED / f"usr/lib/openssh/sshd-{name.lower()}" for name in ("Session", "Auth")}
        options += [f"Sshd{name}Path {path}" for name, path in helpers.items() if path.exists()]
        options += ["PerSourcePenalties no"] if helpers["Session"].exists() else []
        (config := self.directory / "sshd_config").write_text("\n".join(options) + "\n")
        libraries = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, UNPACKED.glob("usr/lib/*-linux-gnu")))}
        log = self.directory / "sshd.log"
        command = ["unshare", "-Urm", "sh", "-c", _ENTER, self.etc, sshd, "-D", "-f", config, "-E", log]
        log.touch()
        self._process = subprocess.Popen(command, env=os.environ | libraries)
        eventually(lambda: log.read_text().count("listening") == len(MACHINES) or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def forget(self):
        for path in (path for name in MACHINES for path in (self.directory / name).iterdir()):
            path.unlink()

    def answer(self, machine, name, script):
        (self.directory / machine / name).write_text(script)

    def prints(self, machine, name, text):
        (self.directory / machine / f"{name}.out").write_text(text)
        self.answer(machine, name, f'cat "$MACHINE/{name}.out"')

    def calls(self, machine, name):
        path = self.directory / machine / "calls"
        return [line for line in path.read_text().splitlines() if line.startswith(name)] if path.exists() else []

    def inventory(self, path, **changes):
        """m1 is the control host, and the others run sandboxes. `changes` are variables, by host."""
        # Neither the user's configuration nor their known hosts may count.
        ssh_args = f"""-F /dev/null -o 'UserKnownHostsFile="{self.known_hosts}"' -o GlobalKnownHostsFile=/dev/null"""
        shared = {
            "ansible_user": "admin",
            "ansible_port": self.port,
            "ansible_ssh_private_key_file": str(self.login_key),
            "ansible_ssh_args": ssh_args,
            "ansible_host": "127.0.0.{{ inventory_hostname[1:] }}",
        }
        control, *others = ({name: changes.get(name)} for name in MACHINES)
        groups = {"ramet_control": {"hosts": control}, "ramet_sandbox": {"hosts": others[0] | others[1]}}
        path.write_text(json.dumps({"ramet": {"vars": shared, "children": groups}}))
        return path


def fleet(*arguments, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SSH_", "ANSIBLE_"))}
    command = [sys.executable, "-m", "ramet", "fleet", *map(str, arguments)]
    done = subprocess.run(command, env=environment, input="", capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done
