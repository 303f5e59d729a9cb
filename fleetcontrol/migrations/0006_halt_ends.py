from collections import defaultdict
from typing import Any

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps
from django.db.models import Min

import fleetcontrol.audit.clock


def _store_past_ends(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Replay the records, to find where each halt ended for each scope."""
    database = schema_editor.connection
    scopes, records, acks, workers, ends = (
        apps.get_model("fleetcontrol", name).objects.using(database.alias)
        for name in ("Scope", "Record", "Ack", "Worker", "HaltEnd")
    )
    ids = dict(scopes.values_list("name", "pk"))
    below = defaultdict(list)
    for name, pk in ids.items():
        for above in {"*", *("/".join(name.split("/")[:depth]) for depth in range(1, name.count("/") + 2))}:
            below[ids[above]].append(pk)
    halting: defaultdict[int, set[tuple[int, str]]] = defaultdict(set)
    began: dict[int, Any] = {}
    for record in records.order_by("pk").iterator():
        for pk in below[record.scope_id]:
            if record.state != "run":
                halting[pk].add((record.scope_id, record.source))
                began.setdefault(pk, record)
                continue
            halting[pk].discard((record.scope_id, record.source))
            if not halting[pk] and (first := began.pop(pk, None)):
                late = {*workers.filter(scope=pk, late_halt=first.pk).values_list("pk", flat=True)}
                late.update(_claimed_late(acks.filter(row__scope=pk), first, record))
                ends.create(scope_id=pk, halt_epoch=first.pk, resume=record, late=sorted(late))
    if database.vendor == "postgresql":
        # It builds no index on a table with checks still pending.
        schema_editor.execute("SET CONSTRAINTS ALL IMMEDIATE")


def _claimed_late(acks: Any, first: Any, resume: Any) -> list[int]:
    claims = acks.filter(believes_stopped=True, enforced_epoch__gte=first.pk, received_at__lte=resume.effective_at)
    allowed = first.ack_required_by - first.effective_at
    said = claims.values_list("row", "row__enrolled_at").annotate(Min("received_at"))
    return [row for row, enrolled_at, at in said if at > max(enrolled_at, first.effective_at) + allowed]


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0005_verdicts"),
    ]

    operations = [
        migrations.AddField(
            model_name="evidence",
            name="shown_to",
            field=models.ManyToManyField(related_name="+", to=settings.AUTH_USER_MODEL),
        ),
        migrations.AlterField(
            model_name="assignment",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="started_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="channel",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="credential",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="delivery",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="delivery",
            name="due_at",
            field=models.DateTimeField(db_index=True, default=fleetcontrol.audit.clock.now, null=True),
        ),
        migrations.AlterField(
            model_name="drill",
            name="started_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="drillschedule",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="fence",
            name="requested_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="readiness",
            name="at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="scope",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="spare",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="target",
            name="due_at",
            field=models.DateTimeField(db_index=True, default=fleetcontrol.audit.clock.now, null=True),
        ),
        migrations.AlterField(
            model_name="upstream",
            name="created_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.AlterField(
            model_name="upstream",
            name="heard_at",
            field=models.DateTimeField(default=fleetcontrol.audit.clock.now),
        ),
        migrations.CreateModel(
            name="HaltEnd",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("halt_epoch", models.BigIntegerField()),
                ("late", models.JSONField(default=list)),
                (
                    "resume",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="halt_ends", to="fleetcontrol.record"
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="halt_ends",
                        to="fleetcontrol.scope",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("scope", "halt_epoch"), name="a_halt_ends_once")],
            },
        ),
        migrations.AddField(model_name="paststay", name="signed_off_at", field=models.DateTimeField(null=True)),
        migrations.AddField(model_name="paststay", name="taken_up_at", field=models.DateTimeField(null=True)),
        migrations.AddField(model_name="target", name="disabled_since", field=models.DateTimeField(null=True)),
        migrations.AddField(model_name="target", name="used_at", field=models.DateTimeField(null=True)),
        migrations.RunPython(_store_past_ends),
    ]
