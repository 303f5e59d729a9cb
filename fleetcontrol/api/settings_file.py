"""The settings file, as `fleetcontrol apply` and `export` send and get it."""

import msgspec
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint
from fleetcontrol.api.fields import Choice, Shape, Strict
from fleetcontrol.api.schema import struct_body
from fleetcontrol.configuration.applying import apply, export
from fleetcontrol.configuration.shape import File, read_file
from fleetcontrol.scopes.authority import Act


class Application(Strict):
    file = serializers.DictField(help_text="The file's contents, in the shape that a GET gives.")
    variables = serializers.DictField(
        child=serializers.CharField(allow_blank=True), default=dict, help_text="The value of each `url_env` in it."
    )
    prune = serializers.BooleanField(default=False, help_text="Remove what its scopes, and those below, have beside.")
    check = serializers.BooleanField(default=False, help_text="Change nothing.")


class SettingsChange(Shape):
    does = Choice(["add", "change", "remove"])
    what = serializers.CharField()


class NewSecret(Shape):
    of = serializers.CharField()
    secret = serializers.CharField()


class Applied(Shape):
    changes = SettingsChange(many=True)
    kept = serializers.ListField(child=serializers.CharField(), help_text="What only `prune` would remove.")
    notes = serializers.ListField(child=serializers.CharField())
    secrets = NewSecret(many=True, help_text="Of what was made. Shown only now.")


class SettingsView(Endpoint):
    @extend_schema(summary="Export settings", responses={200: struct_body(File)["application/json"]})
    def get(self, request: Request) -> Response:
        """An admin, for the scopes that they administer. It holds no secret."""
        return Response(msgspec.to_builtins(export(self.authority(Act.ADMINISTER))))

    @extend_schema(summary="Apply settings", request=Application, responses=Applied)
    def post(self, request: Request) -> Response:
        """An admin. All or nothing, and each change is audited under the caller. It never loosens a halt."""
        self.authority(Act.ADMINISTER)
        body = self.body(Application)
        outcome = apply(actor=self.actor, file=read_file(body.pop("file")), **body)
        secrets = [{"of": of, "secret": secret} for of, secret in outcome.secrets]
        return Response(Applied(vars(outcome) | {"secrets": secrets}).data)
