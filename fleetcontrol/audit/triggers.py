"""The triggers that make the database itself refuse to rewrite history."""

from django.apps import apps
from django.db import connection

from fleetcontrol.audit.models import History

_MESSAGE = "fleetcontrol history is append-only"
_POSTGRESQL_FUNCTION = f"""
    CREATE OR REPLACE FUNCTION fleetcontrol_refuse() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN RAISE integrity_constraint_violation USING MESSAGE = '{_MESSAGE}'; END $$
"""


def install_triggers() -> None:
    missing = missing_triggers()
    with connection.cursor() as cursor:
        if missing and connection.vendor == "postgresql":
            cursor.execute(_POSTGRESQL_FUNCTION)
        for name, definition in missing.items():
            replace = "OR REPLACE " if connection.vendor == "postgresql" else ""
            cursor.execute(f"CREATE {replace}TRIGGER {name} {definition}")


def missing_triggers() -> dict[str, str]:
    """The definitions, by name, of the triggers that are absent or switched off."""
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(
                "SELECT tgname FROM pg_trigger WHERE tgenabled IN ('O', 'A') AND pg_table_is_visible(tgrelid)"
            )
        else:
            cursor.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'")
        present = {name for (name,) in cursor.fetchall()}
    return {
        f"{table}_{suffix}": definition
        for table in history_tables()
        for suffix, definition in _definitions(table).items()
        if f"{table}_{suffix}" not in present
    }


def history_tables() -> dict[str, str]:
    """Each append-only table, with its primary key's column."""
    return {
        model._meta.db_table: str(model._meta.pk.column) for model in apps.get_models() if issubclass(model, History)
    }


def _definitions(table: str) -> dict[str, str]:
    if connection.vendor == "postgresql":
        return {"kept": f"BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} EXECUTE FUNCTION fleetcontrol_refuse()"}
    refuse = f"BEGIN SELECT RAISE(ABORT, '{_MESSAGE}'); END"
    key = history_tables()[table]
    return {
        "no_update": f"BEFORE UPDATE ON {table} {refuse}",
        "no_delete": f"BEFORE DELETE ON {table} {refuse}",
        # INSERT OR REPLACE deletes a row without firing the trigger above.
        "no_replace": f"BEFORE INSERT ON {table} WHEN EXISTS (SELECT 1 FROM {table} WHERE {key} = NEW.{key}) {refuse}",
    }
