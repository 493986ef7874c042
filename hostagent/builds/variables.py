"""`$NAME` in the arguments of ENV, WORKDIR, USER and COPY.

The SDK has taken out a Dockerfile's quotes and escapes already, so every character but a reference stands for itself.
"""

import re
from collections.abc import Mapping

from hostagent.builds.errors import StepFailed
from hostagent.templates.shell import abridged

MAX_BYTES = 128 * 1024 - 1024  # Linux starts no program with a longer variable.
MAX_DEPTH = 16
_TOKEN = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(\}|:?[-+?])|\$\{|\}", re.ASCII)


def _expand(text: str, at: int, values: Mapping[str, str], depth: int) -> tuple[str, int]:
    """Up to the end, or inside braces up to the closing one. Returns the result and where it stopped."""
    result = ""
    while token := _TOKEN.search(text, at):
        result, at = result + text[at : token.start()], token.end()
        name, operator = token[1] or token[2], token[3] or "}"
        if token[0] == "}":
            if depth:
                return result, at
            result += "}"
        elif not name or depth == MAX_DEPTH:
            raise StepFailed(
                f"Cannot expand '{abridged(text)}': only $A, ${{A}}, ${{A:-b}}, ${{A:+b}} and ${{A:?b}} are supported."
            )
        elif operator == "}":
            result += values.get(name, "")
        else:
            word, at = _expand(text, at, values, depth + 1)
            is_set = bool(values.get(name)) if operator[0] == ":" else name in values
            if operator[-1] == "?" and not is_set:
                raise StepFailed(f"{name}: {abridged(word) or 'it is not set'}.")
            result += (word if is_set else "") if operator[-1] == "+" else (values[name] if is_set else word)
        if len(result) > MAX_BYTES:
            raise StepFailed(f"'{abridged(text)}' expands to over {MAX_BYTES} bytes, more than Linux passes on.")
    if depth:
        raise StepFailed(f"Cannot expand '{abridged(text)}': a brace is not closed.")
    return result + text[at:], len(text)


def expand(text: str, values: Mapping[str, str]) -> str:
    # E2B expands in a shell of root's, whoever the current user is.
    return _expand(text, 0, {"HOME": "/root", **values}, 0)[0]
