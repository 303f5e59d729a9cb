"""Users, grants and tokens."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Paging, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Labels, Number, Optional, Shape, Strict, Time
from fleetcontrol.scopes import models
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.grants import grant_role, revoke_grant, visible_grants
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.people import add_user, remove_user
from fleetcontrol.scopes.tokens import (
    MAX_OVERLAP_SECONDS,
    OVERLAP_SECONDS,
    add_scope_token,
    add_user_token,
    check_options,
    revoke_token,
    rotate_token,
    visible_tokens,
)
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.workers.agents import add_agent


class Confirm(Shape):
    confirm = serializers.BooleanField(default=False, help_text="Go ahead even if a scope is left with no owner.")


class NewUser(Strict):
    username = serializers.CharField()
    email = Optional()


class User(NewUser):
    id = serializers.IntegerField()
    sso = serializers.SerializerMethodField(help_text="Made by single sign-on.")

    def get_sso(self, user: models.User) -> bool:
        return user.sso_id is not None


class UsersView(Endpoint):
    @extend_schema(summary="List users", parameters=[Paging], responses=page_of(User))
    def get(self, request: Request) -> Response:
        """An admin of `*`."""
        self.authority().require(Act.ADMINISTER, ROOT)
        return self.page(models.User.objects.filter(is_active=True), self.query(Paging), User)

    @extend_schema(summary="Add a user", request=NewUser, responses={201: User})
    def post(self, request: Request) -> Response:
        """An admin of `*`. The board makes the link by which the user sets a password."""
        return Response(User(add_user(actor=self.actor, **self.body(NewUser))).data, 201)


class UserView(Endpoint):
    delete_takes = ("confirm",)

    @extend_schema(summary="Remove a user", parameters=[Confirm], responses={204: None})
    def delete(self, request: Request, username: str) -> Response:
        """An admin of `*`. The user's grants and tokens end too."""
        remove_user(actor=self.actor, username=username, **self.query(Confirm))
        return Response(status=204)


class NewGrant(Strict):
    user = serializers.CharField()
    role = Choice(models.Role.values)
    scope = serializers.CharField()


class Grant(NewGrant):
    id = serializers.IntegerField()
    created_at = Time()
    created_by = serializers.CharField()
    group = serializers.CharField(allow_null=True, help_text="The provider's group that gave it, if one did.")


class GrantsView(Endpoint):
    @extend_schema(summary="List grants", parameters=[ScopePaging], responses=page_of(Grant))
    def get(self, request: Request) -> Response:
        """An admin."""
        authority, query = self.authority(Act.ADMINISTER), self.query(ScopePaging)
        return self.page(visible_grants(authority).filter(authority.narrowed(query["scope"])), query, Grant)

    @extend_schema(summary="Grant a role", request=NewGrant, responses={201: Grant})
    def post(self, request: Request) -> Response:
        """An admin. The role holds on the scope and all below it."""
        return Response(Grant(grant_role(actor=self.actor, **self.body(NewGrant))).data, 201)


class GrantView(Endpoint):
    delete_takes = ("confirm",)

    @extend_schema(summary="Revoke a grant", parameters=[Confirm], responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin."""
        revoke_grant(actor=self.actor, grant_id=id, **self.query(Confirm))
        return Response(status=204)


class TokenFields(Strict):
    kind = Choice(models.TokenKind.values)
    scope = Optional(help_text="For any kind but `user`.")
    gated = serializers.BooleanField(default=False, help_text="All side effects of its workers pass through the gate.")
    may_continue = serializers.BooleanField(default=False, help_text="Its workers may go on while out of contact.")
    adds_scopes = serializers.BooleanField(default=False, help_text="Its workers may add scopes below its own.")
    name = Optional(help_text="A label to know it by.")
    expires_at = Time(default=None, allow_null=True, help_text="A user's token may be given an earlier one.")
    routes = serializers.ListField(
        child=serializers.CharField(),
        max_length=200,
        default=None,
        allow_null=True,
        help_text="For an agent key: the gateway's routes that it may use. By default, all.",
    )
    labels = Labels(help_text="For a join token or an agent key. They win over those that its workers give.")


class NewToken(TokenFields):
    worker_id = Optional(help_text="For an agent key: its agent's name on the roster.")


class OldSecret(Shape):
    expires_at = Time()
    last_used_at = Time(allow_null=True, help_text="Since the rotation.")


class Token(TokenFields):
    id = serializers.IntegerField()
    user = serializers.CharField(allow_null=True)
    created_at = Time()
    created_by = serializers.CharField()
    rotated_at = Time(allow_null=True)
    last_used_at = Time(allow_null=True, help_text="Of its present secret, to within a minute.")
    old_secrets = OldSecret(many=True, help_text="Those from before a rotation that still work.")


class IssuedToken(Token):
    token = serializers.CharField(help_text="Shown only now.")
    worker = serializers.IntegerField(required=False, help_text="For a new agent key: the id of its row.")


class TokensView(Endpoint):
    @extend_schema(summary="List tokens", parameters=[ScopePaging], responses=page_of(Token))
    def get(self, request: Request) -> Response:
        """Your own, and those of the scopes that you administer. Never their secrets."""
        authority, query = Authority(self.actor), self.query(ScopePaging)
        return self.page(visible_tokens(authority).filter(authority.narrowed(query["scope"])), query, Token)

    @extend_schema(summary="Make a token", request=NewToken, responses={201: IssuedToken})
    def post(self, request: Request) -> Response:
        """An admin, for a scope's token or an agent key. Anyone, for a token of kind `user`, which acts as them."""
        body = self.body(NewToken)
        of_an_agent = {name: body.pop(name) for name in ("worker_id", "routes")}
        if body["kind"] == models.TokenKind.AGENT:
            check_options(body["kind"], body)
            named = {name: body[name] for name in ("scope", "name", "expires_at", "labels")}
            row, key = add_agent(actor=self.actor, **named, **of_an_agent)
            return Response({**Token(row.join_token).data, "token": key, "worker": row.pk}, 201)
        for name in filter(of_an_agent.get, of_an_agent):
            raise Invalid("Only an agent key takes this.", field=name)
        if body["kind"] != models.TokenKind.USER:
            token, secret = add_scope_token(actor=self.actor, **body)
        elif given := next(filter(body.get, ("scope", "labels", *models.JOIN_OPTIONS)), None):
            raise Invalid("A user's token has all that user's roles.", field=given)
        else:
            assert self.actor.user
            token, secret = add_user_token(
                actor=self.actor, user=self.actor.user, name=body["name"], expires_at=body["expires_at"]
            )
        return Response({**Token(token).data, "token": secret}, 201)


class TokenView(Endpoint):
    @extend_schema(summary="Revoke a token", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin, or the token's user. Workers that a join token enrolled stay enrolled."""
        revoke_token(actor=self.actor, token_id=id)
        return Response(status=204)


class Rotation(Strict):
    overlap_seconds = Number(
        default=OVERLAP_SECONDS, max_value=MAX_OVERLAP_SECONDS, help_text="How long its earlier secrets still work."
    )
    expires_at = Time(required=False, allow_null=True, help_text="Left out, it lasts as long as the last secret did.")


class RotateView(Endpoint):
    @extend_schema(summary="Rotate a token", request=Rotation, responses={201: IssuedToken})
    def post(self, request: Request, id: int) -> Response:
        """An admin, or for a user's token only that user. It keeps its id, and so its workers and credentials."""
        token, secret = rotate_token(actor=self.actor, token_id=id, **self.body(Rotation))
        return Response({**Token(token).data, "token": secret}, 201)
