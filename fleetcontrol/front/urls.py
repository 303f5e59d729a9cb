"""The root of all routes. None ends in a slash: one that is typed is dropped before it gets here."""

from allauth.account.views import AccountInactiveView, LogoutView
from django.urls import include, path

from fleetcontrol.api.monitoring import HealthView, MetricsView
from fleetcontrol.board import login

urlpatterns = [
    path("api/v1/", include("fleetcontrol.api.urls")),
    path("healthz", HealthView.as_view(schema=None), name="healthz"),
    path("metrics", MetricsView.as_view(schema=None), name="metrics"),
    path("login", login.login, name="account_login"),
    path("login/code", login.code, name="mfa_authenticate"),
    path("login/sso", login.start, name="sso"),
    path("login/sso/return", login.come_back, name="sso-return"),
    path("logout", LogoutView.as_view(), name="account_logout"),
    path("login/removed", AccountInactiveView.as_view(), name="account_inactive"),
    path("", include("fleetcontrol.board.urls")),
]
