"""What someone who copies the database gets."""

from django.db import connection


def dump():
    """Every row of the test's database, as text."""
    with connection.cursor() as cursor:
        rows = []
        for table in connection.introspection.table_names():
            cursor.execute(f"SELECT * FROM {table}")
            rows += cursor.fetchall()
    return repr(rows)
