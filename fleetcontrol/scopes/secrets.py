"""The secrets behind tokens and one-time links. They are random enough that a plain hash protects them."""

import hashlib
import secrets


def new_secret(kind: str) -> str:
    """The prefix tells a reader, and a secret scanner, what it is."""
    return f"fc{kind[0]}_{secrets.token_urlsafe(32)}"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
