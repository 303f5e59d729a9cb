import time
from base64 import b32decode

from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP

SECRET = "GEZDGNBVGY3TQOJQGEZDGNBVGY3TQOJQ"


class Code:
    """What an authenticator app shows at the moment when this is made into text, by another library than allauth."""

    def __init__(self, secret=SECRET, ahead=0):
        self.app, self.ahead = TOTP(b32decode(secret), 6, SHA1(), 30), ahead

    def __str__(self):
        return self.app.generate(time.time() + self.ahead).decode()
