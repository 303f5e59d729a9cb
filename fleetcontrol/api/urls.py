"""The API's routes, below `/api/v1`."""

from django.urls import path, re_path, register_converter
from django.urls.converters import IntConverter

from fleetcontrol.api import (
    access,
    audit,
    drills,
    epochs,
    feed,
    fencing,
    gate,
    monitoring,
    notifications,
    roster,
    scopes,
    tripwires,
    upstreams,
    workers,
)


class RowId(IntConverter):
    """Few enough digits for the database."""

    regex = "[0-9]{1,18}"


register_converter(RowId, "id")

app_name = "api"
urlpatterns = [
    path("scopes", scopes.ScopesView.as_view(), name="scopes"),
    path("scopes/<path:name>", scopes.ScopeView.as_view(), name="scope"),
    path("users", access.UsersView.as_view(), name="users"),
    path("users/<str:username>", access.UserView.as_view(), name="user"),
    path("grants", access.GrantsView.as_view(), name="grants"),
    path("grants/<id:id>", access.GrantView.as_view(), name="grant"),
    path("tokens", access.TokensView.as_view(), name="tokens"),
    path("tokens/<id:id>", access.TokenView.as_view(), name="token"),
    path("tokens/<id:id>/rotate", access.RotateView.as_view(), name="rotate-token"),
    path("epochs", epochs.EpochsView.as_view(), name="epochs"),
    path("epochs/<id:epoch>", epochs.EpochView.as_view(), name="epoch"),
    path("resumes", epochs.ResumesView.as_view(), name="resumes"),
    path("resumes/<id:id>", epochs.ResumeView.as_view(), name="resume"),
    path("resumes/<id:id>/approve", epochs.ApproveView.as_view(), name="approve"),
    path("counter", epochs.CounterView.as_view(), name="counter"),
    path("reconciliation", roster.ReconciliationView.as_view(), name="reconciliation"),
    path("workers", workers.WorkersView.as_view(), name="workers"),
    path("workers/me", workers.SignOffView.as_view(), name="sign-off"),
    path("workers/me/lineage", upstreams.LineageView.as_view(), name="lineage"),
    path("workers/me/unlink", upstreams.UnlinkView.as_view(), name="unlink"),
    path("workers/me/alarm", tripwires.AlarmView.as_view(), name="alarm"),
    path("tree", roster.TreeView.as_view(), name="tree"),
    path("upstreams", upstreams.UpstreamsView.as_view(), name="upstreams"),
    path("upstreams/<id:id>", upstreams.UpstreamView.as_view(), name="upstream"),
    path("workers/<id:id>", roster.WorkerView.as_view(), name="worker"),
    path("workers/<id:id>/acks", roster.WorkerAcksView.as_view(), name="worker-acks"),
    path("workers/<id:id>/attest", roster.AttestView.as_view(), name="attest"),
    path("workers/<id:id>/retire", roster.RetireView.as_view(), name="retire"),
    path("workers/<id:id>/fence", fencing.FenceWorkerView.as_view(), name="fence-worker"),
    path("workers/<id:id>/lift", fencing.LiftWorkerView.as_view(), name="lift-worker"),
    path("credentials", fencing.CredentialsView.as_view(), name="credentials"),
    path("credentials/<id:id>", fencing.CredentialView.as_view(), name="credential"),
    path("assignments", fencing.AssignmentsView.as_view(), name="assignments"),
    path("assignments/<id:id>", fencing.AssignmentView.as_view(), name="assignment"),
    path("fences", fencing.FencesView.as_view(), name="fences"),
    path("fences/<id:id>", fencing.FenceView.as_view(), name="fence"),
    path("activity", gate.ActivityView.as_view(), name="activity"),
    path("gate", gate.GateView.as_view(), name="gate"),
    re_path("^gate/", gate.GateView.as_view(schema=None)),
    path("feed", feed.FeedView.as_view(), name="feed"),
    path("acks", feed.AcksView.as_view(), name="acks"),
    path("gateway/feed", feed.GatewayFeedView.as_view(), name="gateway-feed"),
    path("gateway/acks", feed.GatewayAcksView.as_view(), name="gateway-acks"),
    path("schedules", epochs.SchedulesView.as_view(), name="schedules"),
    path("schedules/<id:id>", epochs.ScheduleView.as_view(), name="schedule"),
    path("tripwires", tripwires.TripwiresView.as_view(), name="tripwires"),
    path("tripwires/<id:id>", tripwires.TripwireView.as_view(), name="tripwire"),
    path("usage", tripwires.UsageView.as_view(), name="usage"),
    path("alerts", tripwires.AlertsView.as_view(), name="alerts"),
    path("escalations", notifications.EscalationsView.as_view(), name="escalations"),
    path("escalations/<id:id>/take", notifications.TakeView.as_view(), name="take"),
    path("channels", notifications.ChannelsView.as_view(), name="channels"),
    path("channels/<id:id>", notifications.ChannelView.as_view(), name="channel"),
    path("channels/<id:id>/test", notifications.ChannelTestView.as_view(), name="test-channel"),
    path("deliveries", notifications.DeliveriesView.as_view(), name="deliveries"),
    path("audit", audit.AuditView.as_view(), name="audit"),
    path("readiness", drills.ReadinessView.as_view(), name="readiness"),
    path("drills", drills.DrillsView.as_view(), name="drills"),
    path("drills/<id:id>", drills.DrillView.as_view(), name="drill"),
    path("drill-schedules", drills.DrillSchedulesView.as_view(), name="drill-schedules"),
    path("drill-schedules/<id:id>", drills.DrillScheduleView.as_view(), name="drill-schedule"),
    path("spares", drills.SparesView.as_view(), name="spares"),
    path("spares/<id:id>", drills.SpareView.as_view(), name="spare"),
    path("audit/export", audit.ExportView.as_view(), name="audit-export"),
    path("audit/verify", audit.VerifyView.as_view(), name="audit-verify"),
    path("in-force", audit.InForceView.as_view(), name="in-force"),
    path("healthz", monitoring.HealthView.as_view(), name="healthz"),
    path("metrics", monitoring.MetricsView.as_view(), name="metrics"),
    path("openapi.json", monitoring.SchemaView.as_view(), name="schema"),
    re_path("", monitoring.UnknownRouteView.as_view()),
]
