from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps


def _fill_in(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """From the texts that held these facts: the thread `halt:EPOCH`, and the cause `page:EPOCH:OPENING:...`."""
    database = schema_editor.connection
    deliveries, drills = (
        apps.get_model("fleetcontrol", name).objects.using(database.alias) for name in ("Delivery", "Drill")
    )
    for thread in set(deliveries.filter(thread__startswith="halt:").values_list("thread", flat=True)):
        deliveries.filter(thread=thread).update(halt_epoch=int(thread.split(":")[1]))
    for pk, cause in list(deliveries.filter(cause__startswith="page:").values_list("pk", "cause")):
        deliveries.filter(pk=pk).update(opening=int(cause.split(":")[2]))
    drills.filter(started_by__startswith="drill-schedule:").update(is_scheduled=True)
    if database.vendor == "postgresql":
        # It builds no index on a table with checks still pending.
        schema_editor.execute("SET CONSTRAINTS ALL IMMEDIATE")


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0007_agents"),
    ]

    operations = [
        migrations.AlterModelTable(name="pulse", table="fleetcontrol_pulse"),
        migrations.RenameModel(old_name="Pulse", new_name="SweepState"),
        migrations.AddField(model_name="drill", name="is_scheduled", field=models.BooleanField(default=False)),
        migrations.AddField(
            model_name="delivery", name="halt_epoch", field=models.BigIntegerField(db_index=True, null=True)
        ),
        migrations.AddField(model_name="delivery", name="opening", field=models.PositiveIntegerField(null=True)),
        migrations.RemoveIndex(model_name="delivery", name="ringing_deliveries"),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(condition=models.Q(ringing=True), fields=["halt_epoch"], name="ringing_deliveries"),
        ),
        migrations.AddIndex(
            model_name="record", index=models.Index(fields=["scope", "stop_epoch"], name="records_of_a_scope")
        ),
        migrations.AddIndex(
            model_name="fence", index=models.Index(fields=["worker", "lifted_at"], name="fences_of_a_worker")
        ),
        migrations.AddIndex(
            model_name="fence", index=models.Index(fields=["token", "lifted_at"], name="fences_of_a_token")
        ),
        migrations.RunPython(_fill_in),
    ]
