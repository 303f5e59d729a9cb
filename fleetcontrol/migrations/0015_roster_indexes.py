from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0014_rollout"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="worker",
            index=models.Index(
                models.F("scope"),
                models.Func("left_epoch", template="COALESCE(%(expressions)s, 9223372036854775807)"),
                name="on_the_roster",
            ),
        ),
        migrations.AddIndex(
            model_name="worker",
            index=models.Index(
                condition=models.Q(("ended_at", None), ("signed_off_at", None)),
                fields=["scope", "left_at"],
                name="forgotten",
            ),
        ),
        migrations.AddIndex(
            model_name="worker",
            index=models.Index(
                condition=models.Q(("gate_closed_at__isnull", False)),
                fields=["scope", "gate_closed_at"],
                name="closed_gates",
            ),
        ),
    ]
