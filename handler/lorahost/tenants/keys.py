"""Tenants' API keys, and the hashes that stand for them in the tenants file."""

import hashlib
import secrets


def new_key() -> str:
    """A random key of 256 bits. Letters, digits and `_` need no quoting in a header or a shell."""
    return f"lh_{secrets.token_hex(32)}"


def key_hash(key: str) -> str:
    """`sha256:` and the hex digest of the key's UTF-8. A key is random, so it needs no salt or slow hash."""
    # A key taken from JSON can hold a lone surrogate, which should be an unknown key and not an exception.
    return f"sha256:{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()}"
