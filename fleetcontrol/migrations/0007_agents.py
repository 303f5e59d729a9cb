import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0006_halt_ends"),
    ]

    operations = [
        migrations.CreateModel(
            name="Traffic",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("enforced_epoch", models.BigIntegerField(default=-1)),
                ("open", models.BigIntegerField(default=0)),
                ("at_provider", models.BigIntegerField(default=0)),
                ("waiting", models.BigIntegerField(default=0)),
                ("knows_revoked", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Usage",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("instance", models.CharField(max_length=64)),
                ("requests", models.BigIntegerField(default=0)),
                ("refused", models.BigIntegerField(default=0)),
                ("input_tokens", models.BigIntegerField(default=0)),
                ("output_tokens", models.BigIntegerField(default=0)),
                ("usd_micros", models.BigIntegerField(default=0)),
                ("unpriced", models.BigIntegerField(default=0)),
                ("last_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.AddField(
            model_name="ahead",
            name="reaches_below",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="token",
            name="labels",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="token",
            name="routes",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="is_agent",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="worker",
            name="is_gateway",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="worker",
            name="routes",
            field=models.JSONField(null=True),
        ),
        migrations.AlterField(
            model_name="token",
            name="kind",
            field=models.CharField(
                choices=[
                    ("user", "User"),
                    ("join", "Join"),
                    ("observer", "Observer"),
                    ("gateway", "Gateway"),
                    ("agent", "Agent"),
                ],
                max_length=10,
            ),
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
                    ("attested", "vouched for"),
                    ("fenced", "fenced"),
                    ("running", "running"),
                ],
                max_length=15,
            ),
        ),
        migrations.AddIndex(
            model_name="worker",
            index=models.Index(condition=models.Q(("is_agent", True)), fields=["scope"], name="agents"),
        ),
        migrations.AddIndex(
            model_name="worker",
            index=models.Index(condition=models.Q(("is_gateway", True)), fields=["left_epoch"], name="gateways"),
        ),
        migrations.AddField(
            model_name="traffic",
            name="agent",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="traffic", to="fleetcontrol.worker"
            ),
        ),
        migrations.AddField(
            model_name="traffic",
            name="gateway",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="traffic_served",
                to="fleetcontrol.worker",
            ),
        ),
        migrations.AddField(
            model_name="usage",
            name="agent",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="usage",
                to="fleetcontrol.worker",
            ),
        ),
        migrations.AddConstraint(
            model_name="traffic",
            constraint=models.UniqueConstraint(fields=("gateway", "agent"), name="one_word_on_an_agent"),
        ),
        migrations.AddConstraint(
            model_name="usage",
            constraint=models.UniqueConstraint(fields=("agent", "instance"), name="one_count_of_usage"),
        ),
    ]
