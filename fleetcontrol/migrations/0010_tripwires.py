import django.db.models.deletion
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

import fleetcontrol.audit.clock

_TOTALS = ("requests", "refused", "input_tokens", "output_tokens", "usd_micros", "unpriced")


def _add_up_usage(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """An agent had a row for each gateway process, and now has one."""
    rows = apps.get_model("fleetcontrol", "Usage").objects.using(schema_editor.connection.alias)
    for agent in set(rows.values_list("agent", flat=True)):
        own = list(rows.filter(agent=agent).order_by("last_at"))
        totals = {name: min(sum(getattr(row, name) for row in own), 2**53 - 1) for name in _TOTALS}
        rows.filter(agent=agent).exclude(pk=own[-1].pk).delete()
        rows.filter(agent=agent).update(**totals)


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0009_narrow_halts"),
    ]

    operations = [
        migrations.CreateModel(
            name="Count",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=30)),
                ("at", models.DateTimeField()),
                ("seconds", models.PositiveIntegerField(default=0)),
                ("total", models.FloatField()),
                ("by", models.JSONField()),
            ],
        ),
        migrations.CreateModel(
            name="Firing",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=64, unique=True)),
                ("fired", models.BooleanField(default=False)),
                ("resolved", models.BooleanField(default=False)),
                ("heard_at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="LastReport",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=300, unique=True)),
                ("counters", models.JSONField()),
                ("at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Tripwire",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "measure",
                    models.CharField(
                        choices=[
                            ("usd", "dollars"),
                            ("tokens", "tokens"),
                            ("requests", "requests"),
                            ("actions", "actions"),
                            ("repeats", "repeats of one tool call"),
                        ],
                        max_length=10,
                    ),
                ),
                ("limit", models.FloatField()),
                ("per_seconds", models.PositiveIntegerField()),
                ("each", models.CharField(choices=[("scope", "Scope"), ("worker", "Worker")], max_length=10)),
                ("kind", models.CharField(blank=True, max_length=20)),
                ("then", models.CharField(choices=[("pause", "Pause"), ("notify", "Notify")], max_length=10)),
                ("created_at", models.DateTimeField(default=fleetcontrol.audit.clock.now)),
                ("created_by", models.TextField()),
                ("removed_at", models.DateTimeField(null=True)),
                ("tripped_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.RunPython(_add_up_usage, migrations.RunPython.noop),
        migrations.RemoveConstraint(
            model_name="usage",
            name="one_count_of_usage",
        ),
        migrations.RemoveField(
            model_name="usage",
            name="instance",
        ),
        migrations.AddConstraint(
            model_name="usage",
            constraint=models.UniqueConstraint(fields=("agent",), name="one_total_of_usage"),
        ),
        migrations.AddField(
            model_name="count",
            name="scope",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
            ),
        ),
        migrations.AddField(
            model_name="tripwire",
            name="scope",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="tripwires", to="fleetcontrol.scope"
            ),
        ),
        migrations.AddIndex(
            model_name="count",
            index=models.Index(fields=["scope", "name", "at"], name="counts_of_a_scope"),
        ),
        migrations.AddIndex(
            model_name="count",
            index=models.Index(fields=["seconds", "at"], name="counts_to_merge"),
        ),
    ]
