import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0010_tripwires"),
    ]

    operations = [
        migrations.CreateModel(
            name="DealtWith",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField()),
                ("by", models.TextField()),
                ("note", models.TextField(blank=True)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Interruption",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(db_index=True)),
                ("epoch", models.BigIntegerField(db_index=True)),
                (
                    "effect",
                    models.CharField(
                        choices=[("unknown", "unknown"), ("done", "happened"), ("none", "did not happen")],
                        max_length=10,
                    ),
                ),
                ("task", models.TextField(blank=True)),
                ("action", models.TextField(blank=True)),
                ("ref", models.TextField(blank=True)),
                ("reason", models.TextField(blank=True)),
                ("effects", models.JSONField()),
                ("call", models.CharField(db_index=True, max_length=32)),
            ],
        ),
        migrations.AddField(
            model_name="ack",
            name="dying",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="ack",
            name="in_flight",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="traffic",
            name="in_flight",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="alive_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="container",
            field=models.CharField(blank=True, default="", max_length=100),
        ),
        migrations.AddField(
            model_name="worker",
            name="ended_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="ended_by",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="worker",
            name="ended_reason",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="worker",
            name="pod_uid",
            field=models.CharField(blank=True, default="", max_length=100),
        ),
        migrations.AddField(
            model_name="worker",
            name="process",
            field=models.CharField(blank=True, default="", max_length=100),
        ),
        migrations.AddField(
            model_name="worker",
            name="witness_wrong_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="verdictchange",
            name="verdict",
            field=models.CharField(
                choices=[
                    ("contradicted", "acted after the halt"),
                    ("overdue", "overdue"),
                    ("waiting", "no answer yet"),
                    ("draining", "finishing work"),
                    ("claimed", "says it stopped"),
                    ("held", "held at the gateway"),
                    ("ended", "seen to end"),
                    ("attested", "vouched for"),
                    ("fenced", "fenced"),
                    ("running", "running"),
                ],
                max_length=15,
            ),
        ),
        migrations.AddIndex(
            model_name="worker",
            index=models.Index(condition=models.Q(("pod_uid__gt", "")), fields=["pod_uid"], name="workers_in_pods"),
        ),
        migrations.AddField(
            model_name="interruption",
            name="entry",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="interruptions", to="fleetcontrol.entry"
            ),
        ),
        migrations.AddField(
            model_name="interruption",
            name="row",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="interruptions",
                to="fleetcontrol.worker",
            ),
        ),
        migrations.AddField(
            model_name="dealtwith",
            name="interruption",
            field=models.OneToOneField(
                on_delete=django.db.models.deletion.PROTECT, related_name="dealt_with", to="fleetcontrol.interruption"
            ),
        ),
        migrations.AddIndex(
            model_name="interruption",
            index=models.Index(fields=["row", "at"], name="interruptions_of_a_worker"),
        ),
    ]
