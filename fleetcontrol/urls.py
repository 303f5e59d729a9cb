"""No route ends in a slash: one that is typed is dropped before it gets here."""

from django.urls import include, path

from fleetcontrol.api.health import HealthView

urlpatterns = [
    path("api/v1/", include("fleetcontrol.api.urls")),
    path("healthz", HealthView.as_view(schema=None), name="healthz"),
    path("", include("fleetcontrol.board.urls")),
]
