"""Sessions, stored under a hash of their cookie, so that a copy of the database logs nobody in."""

from typing import Any

from django.contrib.sessions.backends import db
from django.contrib.sessions.models import Session
from django.utils import timezone

from fleetcontrol.scopes.tokens import hash_secret


def stored_key(cookie: str) -> str:
    """As much of the hash as Django's column holds."""
    return hash_secret(cookie)[:40]


class SessionStore(db.SessionStore):
    """Only the methods that the board uses: it has no asynchronous view."""

    def _get_session_from_db(self) -> Session | None:
        found = Session.objects.filter(pk=stored_key(self.session_key or ""), expire_date__gt=timezone.now()).first()
        if found is None:
            self._session_key = None
        return found

    def create_model_instance(self, data: dict[str, Any]) -> Any:
        row = super().create_model_instance(data)
        row.session_key = stored_key(row.session_key)
        return row

    def exists(self, session_key: str) -> bool:
        return super().exists(stored_key(session_key or ""))

    def delete(self, session_key: str | None = None) -> None:
        if cookie := session_key or self.session_key:
            super().delete(stored_key(cookie))
