"""Identifiers and secrets."""

import base64
import secrets


def new_id(prefix: str = "") -> str:
    """100 random bits in lowercase letters and digits, which fit in a DNS label and a file name."""
    return prefix + base64.b32encode(secrets.token_bytes(15)).decode().lower()[:20]


def new_api_key() -> str:
    """Older E2B SDKs refuse a key of any other shape."""
    return "e2b_" + secrets.token_hex(20)
