"""No route ends in a slash: one that is typed is dropped before it gets here."""

from allauth.account.views import AccountInactiveView, LogoutView
from django.urls import include, path

from fleetcontrol.api.health import HealthView
from fleetcontrol.api.metrics import MetricsView
from fleetcontrol.board import login, sso

urlpatterns = [
    path("api/v1/", include("fleetcontrol.api.urls")),
    path("healthz", HealthView.as_view(schema=None), name="healthz"),
    path("metrics", MetricsView.as_view(schema=None), name="metrics"),
    path("login", login.login, name="account_login"),
    path("login/code", login.code, name="mfa_authenticate"),
    path("login/sso", sso.start, name="sso"),
    path("login/sso/return", sso.come_back, name="sso-return"),
    path("logout", LogoutView.as_view(), name="account_logout"),
    path("login/removed", AccountInactiveView.as_view(), name="account_inactive"),
    path("", include("fleetcontrol.board.urls")),
]
