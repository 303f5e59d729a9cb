from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0012_secrets"),
    ]

    operations = [
        migrations.AddField(
            model_name="channel",
            name="url_env",
            field=models.CharField(db_default="", max_length=200),
        ),
    ]
