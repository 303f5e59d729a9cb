"""The secrets behind tokens and one-time links. They are random enough that a plain hash protects them."""

import hashlib
import secrets


def new_secret(kind: str) -> str:
    return prefix_of(kind) + secrets.token_urlsafe(32)


def prefix_of(kind: str) -> str:
    """It tells a reader, and a secret scanner, what a secret is."""
    return f"fc{kind[0]}_"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def fingerprint(secret_hash: str) -> str:
    """What the audit history holds of a secret: enough to show that its stored hash was swapped."""
    return hash_secret(secret_hash)[:24]
