"""Why a request was refused. Each way in shows these in its own manner."""


class Refusal(Exception):
    """Says what is wrong and what to do. `field` names the input at fault, if one is."""

    status = 400

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field


class Invalid(Refusal):
    pass


class Unauthenticated(Refusal):
    status = 401


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class TooSlow(Refusal):
    status = 408


class Conflict(Refusal):
    status = 409


class TooLarge(Refusal):
    status = 413


class KeyReused(Refusal):
    status = 422


class Flooding(Refusal):
    status = 429


class HeadTooLarge(Refusal):
    status = 431


class Unavailable(Refusal):
    status = 503
