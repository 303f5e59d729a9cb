import hashlib
import hmac
from typing import Any

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

import fleetcontrol.audit.clock
from fleetcontrol.encryption.fields import EncryptedField, read


def _prepare(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """All that needs no key. Secrets stay in the clear here, and `encrypt_the_plain` follows."""
    database = schema_editor.connection

    def rows(name: str) -> Any:
        return apps.get_model(name if "." in name else f"fleetcontrol.{name}").objects.using(database.alias)

    for pk, url in list(rows("Channel").values_list("pk", "url")):
        rows("Channel").filter(pk=pk).update(scheme=url.partition("://")[0].lower())
    for cookie in list(rows("sessions.Session").values_list("pk", flat=True)):
        rows("sessions.Session").filter(pk=cookie).update(session_key=hashlib.sha256(cookie.encode()).hexdigest()[:40])
    authenticators = rows("mfa.Authenticator")
    codes = {each.user_id: _unused(each.data) for each in authenticators.filter(type="recovery_codes")}
    for app in list(authenticators.filter(type="totp")):
        unused = " ".join(codes.get(app.user_id, ()))
        rows("TwoStep").create(user_id=app.user_id, seed=read(app.data["secret"]), recovery_codes=read(unused))
    authenticators.filter(type="recovery_codes").delete()
    authenticators.filter(type="totp").update(data={})
    for user in sorted(set(rows("Grant").filter(revoked_at=None).exclude(group=None).values_list("user", flat=True))):
        rows("Membership").create(user_id=user, lane="provider")
    if rows("Entry").exists():
        rows("Leftovers").create(pk=1)
    if database.vendor == "postgresql":
        # It builds no index on a table with checks still pending.
        schema_editor.execute("SET CONSTRAINTS ALL IMMEDIATE")


def _unused(data: dict[str, Any]) -> list[str]:
    """allauth kept either the recovery codes, or a seed from which it made them thus."""
    if "migrated_codes" in data:
        return list(data["migrated_codes"])
    mac, codes = hmac.new(data["seed"].encode(), digestmod="sha1"), []
    for index in range(10):
        mac.update(f"{index:3},".encode())
        if not data["used_mask"] & (1 << index):
            codes.append(f"{int.from_bytes(mac.digest()[:4]) % 10**8:08}")
    return codes


def _id() -> tuple[str, Any]:
    return "id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


def _user() -> tuple[str, Any]:
    return "user", models.OneToOneField(
        on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
    )


class Migration(migrations.Migration):
    dependencies = [
        ("fleetcontrol", "0011_endings"),
        ("mfa", "0003_authenticator_type_uniq"),
        ("sessions", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="KeyHolder",
            fields=[
                ("name", models.CharField(max_length=300, primary_key=True, serialize=False)),
                ("key_ids", models.JSONField()),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(name="Leftovers", fields=[_id()]),
        migrations.CreateModel(
            name="Destination",
            fields=[
                _id(),
                ("address", models.CharField(max_length=300)),
                ("created_at", models.DateTimeField(default=fleetcontrol.audit.clock.now)),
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
            name="TwoStep",
            fields=[_id(), ("seed", EncryptedField()), ("recovery_codes", EncryptedField(blank=True)), _user()],
        ),
        migrations.CreateModel(
            name="Membership",
            fields=[
                _id(),
                ("due_at", models.DateTimeField(db_index=True, default=fleetcontrol.audit.clock.now, null=True)),
                ("lane", models.CharField(max_length=250)),
                ("claimed_until", models.DateTimeField(null=True)),
                ("tries", models.PositiveIntegerField(default=0)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("refresh_token", EncryptedField(blank=True)),
                ("lists_groups", models.BooleanField(default=False)),
                ("unconfirmed_since", models.DateTimeField(null=True)),
                _user(),
            ],
            options={"abstract": False},
        ),
        migrations.AddField("channel", "limited", models.BooleanField(db_default=False)),
        migrations.AddField("channel", "scheme", models.TextField(db_default="")),
        migrations.AddField("upstream", "limited", models.BooleanField(db_default=False)),
        migrations.AlterField("channel", "url", EncryptedField()),
        migrations.AlterField("channel", "secret", EncryptedField(blank=True)),
        migrations.AlterField("upstream", "join_token", EncryptedField(blank=True)),
        migrations.AlterField("upstream", "row_token", EncryptedField(blank=True)),
        migrations.AlterField("upstream", "instance", EncryptedField()),
        migrations.AlterField("target", "prior", EncryptedField(null=True)),
        migrations.RunPython(_prepare),
    ]
