import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import fleetcontrol.federation.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="User",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("password", models.CharField(max_length=128, verbose_name="password")),
                ("last_login", models.DateTimeField(blank=True, null=True, verbose_name="last login")),
                ("username", models.CharField(max_length=150, unique=True)),
                ("email", models.EmailField(blank=True, max_length=254)),
                ("is_active", models.BooleanField(default=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Channel",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", models.CharField(max_length=20)),
                ("service", models.CharField(max_length=100)),
                ("name", models.CharField(blank=True, max_length=200)),
                ("step", models.PositiveSmallIntegerField(default=1)),
                ("url", models.TextField()),
                ("secret", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                ("removed_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Counter",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("value", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Entry",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("at", models.DateTimeField(db_index=True)),
                ("actor", models.TextField()),
                ("action", models.CharField(max_length=50)),
                ("scope", models.CharField(db_index=True, max_length=200)),
                ("subject", models.CharField(db_index=True, max_length=250)),
                ("details", models.JSONField()),
                ("previous_hash", models.CharField(max_length=64)),
                ("hash", models.CharField(max_length=64)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Head",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("entry", models.BigIntegerField(default=0)),
                (
                    "hash",
                    models.CharField(
                        default="0000000000000000000000000000000000000000000000000000000000000000", max_length=64
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Identity",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(default=fleetcontrol.federation.models.random_name, max_length=32)),
                ("salt", models.CharField(default=fleetcontrol.federation.models.random_name, max_length=32)),
            ],
        ),
        migrations.CreateModel(
            name="Pulse",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("ran_at", models.DateTimeField(null=True)),
                ("ran_by", models.CharField(blank=True, max_length=10)),
                ("failed_steps", models.JSONField(default=list)),
                ("celery_at", models.DateTimeField(null=True)),
                ("logged_epoch", models.BigIntegerField(default=0)),
                ("logged_worker", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Scope",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200, unique=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("retired_at", models.DateTimeField(null=True)),
                ("ack_within_seconds", models.PositiveIntegerField(null=True)),
                ("escalate_after_seconds", models.PositiveIntegerField(null=True)),
                ("lease_seconds", models.PositiveIntegerField(null=True)),
                ("forget_after_seconds", models.PositiveIntegerField(null=True)),
                (
                    "fencing",
                    models.CharField(choices=[("auto", "Auto"), ("manual", "Manual")], max_length=10, null=True),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Uptime",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("started_at", models.DateTimeField()),
                ("last_at", models.DateTimeField()),
                ("address", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now, null=True)),
                ("lane", models.CharField(max_length=250)),
                ("claimed_until", models.DateTimeField(null=True)),
                ("tries", models.PositiveIntegerField(default=0)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("address", models.EmailField(blank=True, max_length=254)),
                ("recipient", models.TextField()),
                ("cause", models.CharField(max_length=250)),
                ("thread", models.CharField(db_index=True, max_length=250)),
                ("message_id", models.CharField(max_length=40)),
                ("event", models.CharField(max_length=50)),
                (
                    "tone",
                    models.CharField(
                        choices=[("news", "News"), ("alarm", "Alarm"), ("resolved", "Resolved")], max_length=10
                    ),
                ),
                ("title", models.TextField()),
                ("body", models.TextField()),
                ("data", models.JSONField()),
                ("checkpoint", models.CharField(max_length=90)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("delivered_at", models.DateTimeField(null=True)),
                ("ringing", models.BooleanField(default=False)),
                (
                    "channel",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="deliveries",
                        to="fleetcontrol.channel",
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("started_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_at", models.DateTimeField(null=True)),
                ("error", models.TextField(blank=True)),
                (
                    "delivery",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="attempts", to="fleetcontrol.delivery"
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="Ack",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("received_at", models.DateTimeField()),
                ("enforced_epoch", models.BigIntegerField()),
                ("believes_stopped", models.BooleanField()),
                ("seq", models.BigIntegerField()),
                ("last_completed_action", models.TextField(blank=True)),
                ("stop_log_ref", models.TextField(blank=True)),
                ("counts", models.JSONField(null=True)),
                ("outcomes", models.JSONField(null=True)),
                (
                    "entry",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="acks", to="fleetcontrol.entry"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Grant",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "role",
                    models.CharField(
                        choices=[
                            ("auditor", "Auditor"),
                            ("responder", "Responder"),
                            ("owner", "Owner"),
                            ("admin", "Admin"),
                        ],
                        max_length=10,
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                ("revoked_at", models.DateTimeField(null=True)),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="grants", to=settings.AUTH_USER_MODEL
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="grants", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Invitation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "purpose",
                    models.CharField(
                        choices=[
                            ("first_owner", "First Owner"),
                            ("set_password", "Set Password"),
                            ("log_in", "Log In"),
                        ],
                        max_length=20,
                    ),
                ),
                ("secret_hash", models.CharField(max_length=64, unique=True)),
                ("expires_at", models.DateTimeField()),
                (
                    "user",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="invitations",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Record",
            fields=[
                ("stop_epoch", models.BigIntegerField(primary_key=True, serialize=False)),
                (
                    "state",
                    models.CharField(choices=[("run", "Run"), ("pause", "Pause"), ("stop", "Stop")], max_length=5),
                ),
                ("source", models.CharField(default="local", max_length=200)),
                ("issued_at", models.DateTimeField()),
                ("effective_at", models.DateTimeField(db_index=True)),
                ("ack_required_by", models.DateTimeField()),
                ("escalate_at", models.DateTimeField()),
                ("stop_owner", models.TextField()),
                ("authority_ref", models.TextField()),
                ("reason", models.TextField()),
                ("decision_ref", models.TextField(blank=True)),
                ("masked", models.BooleanField(default=False)),
                ("drill", models.BooleanField(default=False)),
                ("halt_epoch", models.BigIntegerField(null=True)),
                ("halt_started_at", models.DateTimeField(null=True)),
                ("idempotency_key", models.CharField(max_length=64, null=True, unique=True)),
                ("request_digest", models.CharField(blank=True, max_length=64)),
                (
                    "grant",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="records",
                        to="fleetcontrol.grant",
                    ),
                ),
                (
                    "supersedes",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="superseded_by",
                        to="fleetcontrol.record",
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="records", to="fleetcontrol.scope"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "state",
                    models.CharField(choices=[("run", "Run"), ("pause", "Pause"), ("stop", "Stop")], max_length=5),
                ),
                ("reason", models.TextField()),
                ("decision_ref", models.TextField(blank=True)),
                ("masked", models.BooleanField(default=False)),
                ("ack_within_seconds", models.PositiveIntegerField(null=True)),
                ("escalate_after_seconds", models.PositiveIntegerField(null=True)),
                ("issued_at", models.DateTimeField()),
                ("effective_at", models.DateTimeField()),
                ("stop_owner", models.TextField()),
                ("authority_ref", models.TextField()),
                ("idempotency_key", models.CharField(max_length=64, null=True, unique=True)),
                ("request_digest", models.CharField(blank=True, max_length=64)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("published", "Published"),
                            ("skipped", "Skipped"),
                            ("cancelled", "Cancelled"),
                        ],
                        db_index=True,
                        default="pending",
                        max_length=10,
                    ),
                ),
                ("note", models.TextField(blank=True)),
                (
                    "grant",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleetcontrol.grant",
                    ),
                ),
                (
                    "record",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="schedule",
                        to="fleetcontrol.record",
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="schedules", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Readiness",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("by", models.TextField()),
                ("ready", models.BooleanField()),
                ("checks", models.JSONField()),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Escalation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("halt_epoch", models.BigIntegerField(unique=True)),
                ("opened_at", models.DateTimeField()),
                ("closed_at", models.DateTimeField(db_index=True, null=True)),
                ("closed_because", models.CharField(blank=True, max_length=20)),
                ("opening", models.PositiveIntegerField(default=0)),
                ("raised_at", models.DateTimeField()),
                ("round", models.PositiveIntegerField(default=0)),
                ("next_page_at", models.DateTimeField(null=True)),
                ("steps", models.JSONField(default=dict)),
                ("concerns", models.JSONField(default=dict)),
                ("about", models.ManyToManyField(related_name="+", to="fleetcontrol.scope")),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="escalations", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="DrillSchedule",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "kind",
                    models.CharField(choices=[("rehearsal", "rehearsal"), ("roll_call", "roll call")], max_length=10),
                ),
                ("every_days", models.PositiveSmallIntegerField()),
                ("next_at", models.DateTimeField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                ("removed_at", models.DateTimeField(null=True)),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="channel",
            name="scope",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="channels", to="fleetcontrol.scope"
            ),
        ),
        migrations.CreateModel(
            name="Assignment",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("backend", models.CharField(max_length=100)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                ("removed_at", models.DateTimeField(null=True)),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="assignments", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Ahead",
            fields=[
                ("worker", models.BigIntegerField(primary_key=True, serialize=False)),
                ("worker_id", models.CharField(max_length=200)),
                ("epoch", models.BigIntegerField()),
                ("noticed_at", models.DateTimeField()),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Spare",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("backend", models.CharField(max_length=100)),
                ("ref", models.CharField(max_length=500)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                ("removed_at", models.DateTimeField(null=True)),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Drill",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "kind",
                    models.CharField(choices=[("rehearsal", "rehearsal"), ("roll_call", "roll call")], max_length=10),
                ),
                ("started_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_by", models.TextField()),
                ("authority_ref", models.TextField()),
                ("conducted_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(db_index=True, null=True)),
                ("passed", models.BooleanField(null=True)),
                ("checks", models.JSONField()),
                ("answers", models.JSONField(null=True)),
                (
                    "record",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleetcontrol.record",
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="drills", to="fleetcontrol.scope"
                    ),
                ),
                (
                    "spare",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleetcontrol.spare",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Take",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("opening", models.PositiveIntegerField()),
                ("by", models.TextField()),
                ("at", models.DateTimeField()),
                ("until", models.DateTimeField()),
                (
                    "escalation",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="takes", to="fleetcontrol.escalation"
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Target",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now, null=True)),
                ("lane", models.CharField(max_length=250)),
                ("claimed_until", models.DateTimeField(null=True)),
                ("tries", models.PositiveIntegerField(default=0)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("backend", models.CharField(max_length=100)),
                ("ref", models.CharField(db_index=True, max_length=500)),
                (
                    "reach",
                    models.PositiveSmallIntegerField(
                        choices=[
                            (1, "the gate, and credentials that are the worker's alone"),
                            (2, "shared credentials too"),
                            (3, "processes too"),
                        ],
                        default=1,
                    ),
                ),
                ("wanted", models.BooleanField(db_index=True, default=False)),
                ("revocation_ref", models.CharField(blank=True, max_length=100)),
                ("prior", models.JSONField(null=True)),
                ("applied_at", models.DateTimeField(null=True)),
                ("read_back_at", models.DateTimeField(null=True)),
                ("partial_reads", models.PositiveIntegerField(default=0)),
                ("alarm", models.TextField(blank=True)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("backend", "ref"), name="one_target")],
            },
        ),
        migrations.CreateModel(
            name="Token",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "kind",
                    models.CharField(
                        choices=[("user", "User"), ("join", "Join"), ("observer", "Observer")], max_length=10
                    ),
                ),
                ("name", models.CharField(blank=True, max_length=200)),
                ("secret_hash", models.CharField(max_length=64, unique=True)),
                ("gated", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                ("revoked_at", models.DateTimeField(null=True)),
                (
                    "scope",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="tokens",
                        to="fleetcontrol.scope",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="tokens",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Activity",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("event_id", models.CharField(max_length=200)),
                ("at", models.DateTimeField()),
                ("action", models.TextField()),
                ("worker_id", models.CharField(blank=True, db_index=True, max_length=200)),
                ("ref", models.CharField(blank=True, db_index=True, max_length=500)),
                ("fits", models.PositiveIntegerField()),
                (
                    "bearing",
                    models.CharField(
                        choices=[
                            ("none", "None"),
                            ("contradicts", "contradicts every row that it fits"),
                            ("group", "would contradict some of the rows that it fits"),
                        ],
                        max_length=12,
                    ),
                ),
                ("halt_epoch", models.BigIntegerField(db_index=True, null=True)),
                (
                    "entry",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="activity", to="fleetcontrol.entry"
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="activity", to="fleetcontrol.scope"
                    ),
                ),
                (
                    "observer",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleetcontrol.token",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Topic",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("posted_epoch", models.BigIntegerField()),
                ("posted_counts", models.JSONField(default=dict)),
                (
                    "channel",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.channel"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Upstream",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("url", models.TextField()),
                ("worker_id", models.CharField(max_length=200)),
                ("upstream_scope", models.CharField(max_length=200)),
                ("join_token", models.TextField(blank=True)),
                ("row_token", models.TextField(blank=True)),
                ("instance", models.CharField(max_length=64)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                (
                    "state",
                    models.CharField(
                        choices=[("run", "Run"), ("pause", "Pause"), ("stop", "Stop")], default="run", max_length=5
                    ),
                ),
                ("epoch", models.BigIntegerField(default=0)),
                ("state_epoch", models.BigIntegerField(default=0)),
                ("ack_epoch", models.BigIntegerField(default=0)),
                ("seq", models.BigIntegerField(default=0)),
                ("lineage", models.JSONField(default=dict)),
                ("heard_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("lease_seconds", models.FloatField(default=0)),
                ("lapsed_at", models.DateTimeField(null=True)),
                ("trouble", models.TextField(blank=True)),
                ("report_trouble", models.TextField(blank=True)),
                ("holder", models.CharField(blank=True, max_length=32)),
                ("held_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("ended_by", models.TextField(blank=True)),
                ("ended_because", models.TextField(blank=True)),
                ("left_at", models.DateTimeField(null=True)),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="upstreams", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("worker_id", models.CharField(db_index=True, max_length=200)),
                ("depth", models.PositiveSmallIntegerField(default=0)),
                ("secret_hash", models.CharField(max_length=64, unique=True)),
                ("instance_hash", models.CharField(blank=True, max_length=64)),
                ("declared", models.BooleanField(default=False)),
                ("unknown", models.BooleanField(default=False)),
                ("has_own_credentials", models.BooleanField(default=False)),
                ("kinds", models.JSONField(default=list)),
                ("last_seen", models.DateTimeField(null=True)),
                ("enrolled_at", models.DateTimeField()),
                ("enrolled_epoch", models.BigIntegerField()),
                ("entry_owed", models.BigIntegerField(default=0)),
                ("entry_ack_required_by", models.DateTimeField(null=True)),
                ("entry_escalate_at", models.DateTimeField(null=True)),
                ("ack_covers", models.BigIntegerField(default=-1)),
                ("ack_seq", models.BigIntegerField(default=0)),
                ("ack_stopped", models.BooleanField(default=False)),
                ("ack_digest", models.CharField(blank=True, max_length=64)),
                ("highest_seq", models.BigIntegerField(default=0)),
                ("deadlines_met", models.BigIntegerField(default=0)),
                ("late_halt", models.BigIntegerField(default=0)),
                ("attested_halt", models.BigIntegerField(default=0)),
                ("contradicted_halt", models.BigIntegerField(default=0)),
                ("contradicted_at", models.DateTimeField(null=True)),
                ("gate_closed_at", models.DateTimeField(db_index=True, null=True)),
                ("fenced_at", models.DateTimeField(null=True)),
                ("signed_off_at", models.DateTimeField(null=True)),
                ("signed_off_epoch", models.BigIntegerField(null=True)),
                ("retired_at", models.DateTimeField(null=True)),
                ("left_epoch", models.BigIntegerField(db_index=True, null=True)),
                ("left_at", models.DateTimeField(null=True)),
                (
                    "ack",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleetcontrol.ack",
                    ),
                ),
                (
                    "join_token",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="workers",
                        to="fleetcontrol.token",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="children",
                        to="fleetcontrol.worker",
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="workers", to="fleetcontrol.scope"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="VerdictChange",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("halt_epoch", models.BigIntegerField(db_index=True)),
                (
                    "verdict",
                    models.CharField(
                        choices=[
                            ("contradicted", "acted after the halt"),
                            ("overdue", "overdue"),
                            ("waiting", "no answer yet"),
                            ("draining", "finishing work"),
                            ("claimed", "says it stopped"),
                            ("attested", "vouched for"),
                            ("fenced", "fenced"),
                            ("running", "running"),
                        ],
                        max_length=15,
                    ),
                ),
                ("at", models.DateTimeField()),
                (
                    "entry",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="verdict_changes",
                        to="fleetcontrol.entry",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="verdict_changes",
                        to="fleetcontrol.worker",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="PastStay",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("enrolled_at", models.DateTimeField()),
                ("enrolled_epoch", models.BigIntegerField()),
                ("left_at", models.DateTimeField()),
                ("left_epoch", models.BigIntegerField()),
                (
                    "worker",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="past_stays", to="fleetcontrol.worker"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Fence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "reach",
                    models.PositiveSmallIntegerField(
                        choices=[
                            (1, "the gate, and credentials that are the worker's alone"),
                            (2, "shared credentials too"),
                            (3, "processes too"),
                        ]
                    ),
                ),
                ("halt_epoch", models.BigIntegerField(db_index=True, null=True)),
                ("revocation_ref", models.CharField(max_length=100)),
                ("requested_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("requested_by", models.TextField()),
                ("reason", models.TextField()),
                ("ends_with_halt", models.BooleanField(default=False)),
                ("lifted_at", models.DateTimeField(db_index=True, null=True)),
                ("lifted_by", models.TextField(blank=True)),
                (
                    "origin",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="followers",
                        to="fleetcontrol.fence",
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="fences", to="fleetcontrol.scope"
                    ),
                ),
                (
                    "token",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="fences",
                        to="fleetcontrol.token",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="fences",
                        to="fleetcontrol.worker",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Evidence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("halt_epoch", models.BigIntegerField()),
                (
                    "kind",
                    models.CharField(
                        choices=[("gate", "tried at the gate"), ("observed", "was seen to act")], max_length=10
                    ),
                ),
                ("at", models.DateTimeField()),
                ("recorded_at", models.DateTimeField()),
                ("action", models.TextField(blank=True)),
                ("by", models.TextField()),
                (
                    "row",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="evidence", to="fleetcontrol.worker"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Credential",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("created_by", models.TextField()),
                ("removed_at", models.DateTimeField(null=True)),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="credentials", to="fleetcontrol.scope"
                    ),
                ),
                (
                    "target",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="credentials",
                        to="fleetcontrol.target",
                    ),
                ),
                (
                    "token",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="credentials",
                        to="fleetcontrol.token",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="credentials",
                        to="fleetcontrol.worker",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Attestation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("halt_epoch", models.BigIntegerField()),
                ("at", models.DateTimeField()),
                ("by", models.TextField()),
                ("reason", models.TextField()),
                ("retired", models.BooleanField()),
                (
                    "row",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="attestations",
                        to="fleetcontrol.worker",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Attempts",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("halt_epoch", models.BigIntegerField()),
                ("count", models.BigIntegerField(default=0)),
                ("first_at", models.DateTimeField()),
                ("last_at", models.DateTimeField()),
                ("last_action", models.TextField(blank=True)),
                (
                    "row",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="attempts",
                        to="fleetcontrol.worker",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="ack",
            name="row",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="acks", to="fleetcontrol.worker"
            ),
        ),
        migrations.CreateModel(
            name="InForce",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("source", models.CharField(max_length=200)),
                (
                    "record",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT, related_name="in_force", to="fleetcontrol.record"
                    ),
                ),
                (
                    "scope",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleetcontrol.scope"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("scope", "source"), name="one_record_in_force")],
            },
        ),
        migrations.AddConstraint(
            model_name="grant",
            constraint=models.UniqueConstraint(
                condition=models.Q(("revoked_at", None)), fields=("user", "role", "scope"), name="one_live_grant"
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(condition=models.Q(("ringing", True)), fields=["thread"], name="ringing_deliveries"),
        ),
        migrations.AddConstraint(
            model_name="delivery",
            constraint=models.UniqueConstraint(fields=("cause", "lane"), name="one_delivery_for_each_cause"),
        ),
        migrations.AddConstraint(
            model_name="activity",
            constraint=models.UniqueConstraint(fields=("observer", "event_id"), name="an_event_counts_once"),
        ),
        migrations.AddIndex(
            model_name="verdictchange",
            index=models.Index(fields=["worker", "halt_epoch", "id", "verdict"], name="verdicts_of_a_worker"),
        ),
        migrations.AddConstraint(
            model_name="attempts",
            constraint=models.UniqueConstraint(fields=("row", "halt_epoch"), name="one_count_of_attempts"),
        ),
    ]
