"""Testbed VMs by hand: python -m tests.testbed --help"""

import argparse
import os
import sys

from ramet.errors import RametError
from ramet.progress import step
from tests.testbed import image, inventory, workbench
from tests.testbed.machine import Machine
from tests.testbed.playbook import Playbook


def up(machine: Machine, options: argparse.Namespace) -> None:
    if machine.pid:
        sys.exit(f"{machine.name} is already up. To start afresh, run: python -m tests.testbed down {machine.name}")
    built = image.ensure_built(options.suite, () if options.bare else workbench.PACKAGES)
    with step(f"Booting {machine.name}"):
        machine.create()
        machine.boot(built, cpus=options.cpus, memory_mb=options.memory, disks=[workbench.make_python_disk(machine)])
        workbench.mount_python_disk(machine)
        if not options.bare:
            workbench.prepare_by_hand(machine)
            workbench.sync(machine)
    print(f"ssh -F {machine.ssh_config} {machine.name}")


def onboard(machine: Machine, options: argparse.Namespace) -> None:
    playbook = Playbook(machine, **inventory.variables())
    print(f"To follow it: tail -f {playbook.log}", flush=True)
    if (run := playbook.run(*options.arguments)).status != 0:
        sys.exit(run.output[-6000:])


def ssh(machine: Machine, options: argparse.Namespace) -> None:
    command = machine.ssh_command(*([] if options.command else ["-t"]))
    os.execv(command[0], [*command, machine.name, workbench.in_source_tree(" ".join(options.command) or "exec bash")])


def sync(machine: Machine, options: argparse.Namespace) -> None:
    workbench.sync(machine)
    if options.command:
        ssh(machine, options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.testbed")
    commands = parser.add_subparsers(required=True)

    def command(name, action, summary):
        subparser = commands.add_parser(name, help=summary)
        subparser.add_argument("name", help="the VM's")
        subparser.set_defaults(action=action)
        return subparser

    boot = command("up", up, "boot a new VM, building its image if need be")
    boot.add_argument("--suite", choices=image.SUITES, default=image.SUITES[0])
    boot.add_argument("--bare", action="store_true", help="leave it for the playbook to set up")
    boot.add_argument("--cpus", type=int, default=2)
    boot.add_argument("--memory", type=int, default=6144, metavar="MIB")
    command("ssh", ssh, "run a command, or a shell, as root").add_argument("command", nargs=argparse.REMAINDER)
    command("sync", sync, "copy the work tree in, then run a command").add_argument("command", nargs=argparse.REMAINDER)
    play = command("onboard", onboard, "run the playbook on a bare VM, as `make test-host` does")
    play.add_argument("arguments", nargs=argparse.REMAINDER, help="for ansible-playbook")
    copy = command("copy", lambda machine, options: machine.copy_in(options.sources, options.target), "copy files in")
    copy.add_argument("sources", nargs="+")
    copy.add_argument("target")
    command("reboot", lambda machine, _: machine.reboot(), "reboot, and wait for SSH")
    command("down", lambda machine, _: machine.destroy(), "stop the VM and delete its disks")

    options = parser.parse_args()
    try:
        options.action(Machine(options.name), options)
    except RametError as error:
        sys.exit(str(error))


main()
