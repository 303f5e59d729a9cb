"""Every failing fence that the visitor may know of."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetcontrol.board.fencing.credentials import toll_of
from fleetcontrol.board.pages import page
from fleetcontrol.board.paging import paged
from fleetcontrol.fencing.coverage import failing_for
from fleetcontrol.fencing.models import Credential
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.workers.models import Worker


@page
def failures(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    listed = paged(request, failing_for(authority))
    held = toll_of(authority, Credential.objects.filter(target__in=listed.rows), Worker.objects.none()).held
    return render(request, "board/fencing/failing_page.html", {"page": listed, "held": held})
