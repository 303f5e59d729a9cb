import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps


def _fill_in(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Give each agent its key's labels, and each child its ancestors."""
    database = schema_editor.connection
    rows = apps.get_model("fleetcontrol", "Worker").objects.using(database.alias)
    for pk, labels in list(rows.filter(join_token__labels__isnull=False).values_list("pk", "join_token__labels")):
        rows.filter(pk=pk).update(labels=labels)
    parents = rows.filter(pk__in=rows.values("parent")).order_by("depth").values_list("pk", "parent", "worker_id")
    lineages: dict[int | None, list[object]] = {None: []}
    for pk, parent, name in list(parents):
        lineages[pk] = [*lineages[parent], [name, {}]]
        rows.filter(parent=pk).update(forebears=lineages[pk])
    if database.vendor == "postgresql":
        # It builds no index on a table with checks still pending.
        schema_editor.execute("SET CONSTRAINTS ALL IMMEDIATE")


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0008_message_columns"),
    ]

    operations = [
        migrations.CreateModel(
            name="Resume",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "state",
                    models.CharField(choices=[("run", "Run"), ("pause", "Pause"), ("stop", "Stop")], max_length=5),
                ),
                ("spare_percent", models.PositiveSmallIntegerField(default=0)),
                ("over_seconds", models.PositiveIntegerField(default=0)),
                ("reason", models.TextField()),
                ("decision_ref", models.TextField(blank=True)),
                ("masked", models.BooleanField(default=False)),
                ("deadlines", models.JSONField(default=dict)),
                ("requested_at", models.DateTimeField()),
                ("approved_by", models.TextField(blank=True)),
                ("idempotency_key", models.CharField(max_length=64, null=True, unique=True)),
                ("request_digest", models.CharField(blank=True, max_length=64)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("requested", "waiting for a second owner"),
                            ("under_way", "under way"),
                            ("done", "done"),
                            ("called_off", "called off"),
                        ],
                        max_length=10,
                    ),
                ),
                ("due_at", models.DateTimeField(db_index=True, null=True)),
                ("steps_left", models.PositiveSmallIntegerField(default=0)),
                ("checked_epoch", models.BigIntegerField()),
                ("note", models.TextField(blank=True)),
            ],
        ),
        migrations.RemoveConstraint(
            model_name="haltend",
            name="a_halt_ends_once",
        ),
        migrations.RemoveConstraint(
            model_name="inforce",
            name="one_record_in_force",
        ),
        migrations.AddField(
            model_name="activity",
            name="nature",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="haltend",
            name="barred_since",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="haltend",
            name="eased",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="haltend",
            name="workers",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="inforce",
            name="only_key",
            field=models.CharField(blank=True, default="", max_length=64),
        ),
        migrations.AddField(
            model_name="paststay",
            name="labels",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="record",
            name="approved_by",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="record",
            name="only",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="record",
            name="only_key",
            field=models.CharField(blank=True, default="", max_length=64),
        ),
        migrations.AddField(
            model_name="record",
            name="spare_percent",
            field=models.PositiveSmallIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="record",
            name="two_owners",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="schedule",
            name="only",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="scope",
            name="owners_to_resume",
            field=models.PositiveSmallIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="attested_epoch",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="worker",
            name="forebears",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="worker",
            name="labels",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="worker",
            name="least_epoch",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="worker",
            name="tools",
            field=models.JSONField(null=True),
        ),
        migrations.AddIndex(
            model_name="haltend",
            index=models.Index(fields=["scope", "halt_epoch"], name="ends_of_a_halt"),
        ),
        migrations.AddConstraint(
            model_name="inforce",
            constraint=models.UniqueConstraint(fields=("scope", "source", "only_key"), name="one_record_on_a_line"),
        ),
        migrations.AddField(
            model_name="resume",
            name="lifts",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.record"
            ),
        ),
        migrations.AddField(
            model_name="resume",
            name="owner",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddField(
            model_name="resume",
            name="record",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.record"
            ),
        ),
        migrations.RunPython(_fill_in, migrations.RunPython.noop),
    ]
