"""The `code-interpreter` template, on which E2B's code interpreter SDKs run code. See docs/code-interpreter.md."""

from ramet.interpreter.recipe import CPU_COUNT, MEMORY_MB, NAMES, template
from ramet.interpreter.wheels import download_wheels

__all__ = ["CPU_COUNT", "MEMORY_MB", "NAMES", "download_wheels", "template"]
