import django.db.models.deletion
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps
from django.db.models import Exists, F, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce

_KILLING = 3


def _fill_in_workers(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    database = schema_editor.connection
    workers, acks, attestations, credentials = (
        apps.get_model("fleetcontrol", name).objects.using(database.alias)
        for name in ("Worker", "Ack", "Attestation", "Credential")
    )
    vouched = attestations.filter(row=OuterRef("pk"), halt_epoch=OuterRef("attested_halt")).order_by("-pk")
    workers.exclude(attested_halt=0).update(attested_at=Subquery(vouched.values("at")[:1]))
    fenced = workers.exclude(fenced_at=None)
    fenced.update(fenced_since=F("fenced_at"))
    held = Q(worker=OuterRef("pk")) | Q(token=OuterRef("join_token"))
    fenced.filter(Exists(credentials.filter(held, removed_at=None, target__reach=_KILLING))).update(fence_kills=True)
    workers.filter(pk__in=acks.filter(counts__isnull=False).values("row")).update(is_installation=True)
    root = workers.filter(pk=OuterRef("parent")).values_list(Coalesce("root", "pk"))
    for depth in workers.exclude(depth=0).order_by("depth").values_list("depth", flat=True).distinct():
        workers.filter(depth=depth).update(root=Subquery(root))
    if database.vendor == "postgresql":
        # It builds no index on a table with checks still pending.
        schema_editor.execute("SET CONSTRAINTS ALL IMMEDIATE")


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0004_retired_scopes_and_slow_fences"),
    ]

    operations = [
        migrations.CreateModel(
            name="Probe",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("padding", models.BinaryField()),
            ],
        ),
        migrations.RemoveConstraint(
            model_name="activity",
            name="an_event_counts_once",
        ),
        migrations.RenameField(
            model_name="pulse",
            old_name="logged_epoch",
            new_name="reviewed_epoch",
        ),
        migrations.RemoveField(
            model_name="pulse",
            name="logged_worker",
        ),
        migrations.AddField(
            model_name="activity",
            name="dated",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="record",
            name="scope_deadlines",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="token",
            name="backlog_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="attested_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="fence_kills",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="worker",
            name="fenced_since",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="is_installation",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="worker",
            name="lease_ends_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="root",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="descendants",
                to="fleetcontrol.worker",
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="taken_up_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="activity",
            name="at",
            field=models.DateTimeField(db_index=True),
        ),
        migrations.AlterField(
            model_name="activity",
            name="bearing",
            field=models.CharField(
                choices=[
                    ("none", "None"),
                    ("contradicts", "contradicts every row that it fits"),
                    ("group", "would contradict some of the rows that it fits"),
                    ("doubtful", "is dated after its arrival, so may have come before or after a claim"),
                ],
                max_length=12,
            ),
        ),
        migrations.AlterField(
            model_name="worker",
            name="left_at",
            field=models.DateTimeField(db_index=True, null=True),
        ),
        migrations.AddIndex(
            model_name="activity",
            index=models.Index(fields=["observer", "event_id"], name="events_of_an_observer"),
        ),
        migrations.RunPython(_fill_in_workers),
    ]
