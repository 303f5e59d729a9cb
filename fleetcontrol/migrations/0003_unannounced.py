import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("fleetcontrol", "0002_access")]

    operations = [
        migrations.CreateModel(
            name="Unannounced",
            fields=[
                (
                    "record",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="fleetcontrol.record",
                    ),
                ),
            ],
        ),
    ]
