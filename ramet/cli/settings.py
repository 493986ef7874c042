"""The settings, for a command that a person has typed."""

from ramet.config import Settings, load_settings, unknown_variables
from ramet.progress import console


def settings_with_warnings() -> Settings:
    for name in unknown_variables():
        console.print(f"Warning: {name} is not a setting of Ramet, and has no effect.")
    return load_settings()
