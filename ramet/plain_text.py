"""Text that a sandbox or a user chose, made safe to show."""


def visible(text: str) -> str:
    """One line, in which control characters and the marks that reorder text are written as Python would."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
