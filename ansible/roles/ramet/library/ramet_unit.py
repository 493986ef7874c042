"""Keeps a systemd service enabled, running, and running on its files as they are now.

A handler would forget a restart if the run were cut off before it. Here the host remembers what the service was last
started with, so the next run sees the difference.
"""

import hashlib
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: ramet_unit
short_description: Keep a service enabled and running on its current files
description: [Restarts the service if its unit or a file that it reads has changed since this module last started it.]
options:
  name: {description: The unit's name., type: str, required: true}
  reads: {description: Files that it reads. A symbolic link counts by its target's name., type: list, elements: path}
  reload: {description: Reload a running service in place of restarting it., type: bool, default: false}
"""

APPLIED = Path("/var/lib/ramet-onboarding")


def fingerprint(paths):
    digest = hashlib.sha256()
    for path in paths:
        if path.is_symlink():
            content = path.readlink()
        elif path.is_dir():
            content = sorted(child.name for child in path.iterdir())
        else:
            content = hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
        digest.update(repr((str(path), str(content))).encode())
    return digest.hexdigest()


def main():
    options = {
        "name": {"type": "str", "required": True},
        "reads": {"type": "list", "elements": "path", "default": []},
        "reload": {"type": "bool", "default": False},
    }
    module = AnsibleModule(options, supports_check_mode=True)
    name = module.params["name"]

    def systemctl(*arguments):
        status, output, errors = module.run_command(["systemctl", *arguments])
        if status != 0:
            _, log, _ = module.run_command(["journalctl", "--unit", name, "--lines", "25", "--output", "cat"])
            module.fail_json(f"{errors.strip()}\nThe end of `journalctl -u {name}`:\n{log}")
        return output

    shown = systemctl("show", "--property", "ActiveState,UnitFileState", name)
    state = dict(line.split("=", 1) for line in shown.splitlines())
    wanted = fingerprint([Path("/etc/systemd/system", name), *map(Path, module.params["reads"])])
    record = APPLIED / name
    actions = [] if state["UnitFileState"] == "enabled" else ["enable"]
    if state["ActiveState"] != "active":
        actions.append("restart")
    elif not record.exists() or record.read_text() != wanted:
        actions.append("reload" if module.params["reload"] else "restart")

    if actions and not module.check_mode:
        if "enable" not in actions:  # Enabling reloads as well.
            systemctl("daemon-reload")
        for action in actions:
            systemctl(action, name)
        APPLIED.mkdir(mode=0o700, exist_ok=True)
        record.write_text(wanted)
    module.exit_json(changed=bool(actions), actions=actions)


if __name__ == "__main__":
    main()
