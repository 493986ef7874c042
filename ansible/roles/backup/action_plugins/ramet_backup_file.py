"""Checks a backup on the controller, and returns its path and its secrets without showing them."""

import hashlib
import json
import tarfile
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleActionFail
from ansible.plugins.action import ActionBase

VERSION = 1


def secrets_of(path: Path) -> dict[str, str]:
    with tarfile.open(path, "r:") as archive:
        manifest = json.load(archive.extractfile("backup.json"))
        if manifest["format_version"] != VERSION:
            raise AnsibleActionFail(f"{path} has format version {manifest['format_version']}. Use a later release.")
        for name, digest in manifest["sha256"].items():
            if hashlib.file_digest(archive.extractfile(name), "sha256").hexdigest() != digest:
                raise AnsibleActionFail(f"{path} is damaged: its {name} has changed. Use another backup.")
        return dict(json.load(archive.extractfile("secrets.json")))


class ActionModule(ActionBase):
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        if not self._task.args["path"]:
            raise AnsibleActionFail("Name the backup with `-e backup_file=/ABSOLUTE/PATH`.")
        path = Path(self._task.args["path"]).expanduser().absolute()
        try:
            secrets = secrets_of(path)
        except OSError as error:
            raise AnsibleActionFail(f"Cannot read {path}: {error.strerror}.") from None
        except (tarfile.TarError, KeyError, ValueError):
            raise AnsibleActionFail(
                f"{path} is not a whole backup of Ramet's. Use one that backup.yml wrote."
            ) from None
        # Only now, since no_log in the task would hide the errors above too.
        self._task.no_log = True
        return {"changed": False, "path": str(path), "secrets": secrets}
