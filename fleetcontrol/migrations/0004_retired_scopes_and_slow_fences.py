from typing import Any

from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import F, Q
from django.utils import timezone


def end_what_retired_scopes_left(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """A scope that was added again keeps the channels, schedules and credentials that it has been using since."""

    def rows(name: str) -> Any:
        return apps.get_model("fleetcontrol", name).objects.using(schema_editor.connection.alias)

    now, retired = timezone.now(), Q(scope__retired_at__isnull=False)
    for name in ("Assignment", "DrillSchedule", "Spare"):
        rows(name).filter(retired | Q(created_at__lt=F("scope__created_at")), removed_at=None).update(removed_at=now)
    rows("Channel").filter(retired, removed_at=None).update(removed_at=now, url="", secret="")
    rows("Delivery").filter(channel__removed_at=now).update(due_at=None)
    rows("Credential").filter(retired, removed_at=None, target__wanted=False).update(removed_at=now)
    rows("Schedule").filter(retired, status="pending").update(status="skipped", note="The scope had been retired.")


class Migration(migrations.Migration):
    dependencies = [("fleetcontrol", "0003_unannounced")]

    operations = [
        migrations.AddField(model_name="target", name="effective_at", field=models.DateTimeField(null=True)),
        migrations.RunPython(end_what_retired_scopes_left, migrations.RunPython.noop),
    ]
