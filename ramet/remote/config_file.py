"""The user's config file: which Ramet to reach, and what to create by default. docs/cli.md describes it."""

import difflib
import json
import os
import re
import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ramet.config import Settings, user_directory
from ramet.errors import SetupError


class ConfigFile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    api_url: str | None = None
    api_key: str | None = Field(default=None, repr=False)
    sandbox_url: str | None = None
    admin_key_file: str | None = None
    template: str = "base"
    timeout: int = Field(default=3600, ge=1)
    run: str | None = None


def path_of(settings: Settings) -> Path:
    return settings.config or user_directory("XDG_CONFIG_HOME", ".config") / "config.toml"


def _text(data: bytes) -> str:
    """Notepad and PowerShell write UTF-16, or UTF-8 with a mark. JSON's rule tells those apart in TOML too."""
    return re.sub(r"\r+\n?", "\n", data.decode(json.detect_encoding(data), errors="replace")) + "\n"


def _line_of(text: str, key: str) -> int:
    found = re.search(rf"(?m)^[ \t]*\[*[ \t]*[\"']?{re.escape(key)}[\"']?[ \t]*[=.\]]", text)
    return text.count("\n", 0, found.start()) + 1 if found else 1


def _syntax(path: Path, text: str, error: tomllib.TOMLDecodeError) -> SetupError:
    found = re.fullmatch(r"(?s)(.*) \(at (?:line (\d+).*|end of document)\)", str(error))
    lines = text.split("\n")
    number = int(found[2]) if found and found[2] else len(lines) - 1
    cure = "Put a path with \\ in single quotes." if "\\" in lines[number - 1] else 'A line is: key = "text"'
    return SetupError(f"{path}, line {number}: {found[1] if found else error}. {cure}")


def parse(path: Path, data: bytes) -> ConfigFile:
    """No error repeats a value, which may be a key."""
    try:
        values = tomllib.loads(text := _text(data))
        return ConfigFile.model_validate(
            {k: each.strip() if isinstance(each, str) else each for k, each in values.items()}
        )
    except tomllib.TOMLDecodeError as error:
        raise _syntax(path, text, error) from None
    except ValidationError as invalid:
        problem = invalid.errors()[0]
    key, known = str(problem["loc"][0]), list(ConfigFile.model_fields)
    if problem["type"] != "extra_forbidden":
        raise SetupError(f"{path}, line {_line_of(text, key)}: {key}: {problem['msg']}.")
    close = difflib.get_close_matches(key.lower(), known, 1)
    cure = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
    raise SetupError(f"{path}, line {_line_of(text, key)}: there is no key {key!r}. {cure}")


def load(settings: Settings) -> ConfigFile:
    """The usual file need not exist. One that RAMET_CONFIG names must."""
    path = path_of(settings)
    try:
        return parse(path, path.read_bytes())
    except OSError as error:
        if settings.config is None and (isinstance(error, FileNotFoundError) or not os.access(path.parent, os.X_OK)):
            return ConfigFile()
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
