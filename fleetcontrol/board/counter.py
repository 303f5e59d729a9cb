"""Moving the epoch counter past workers that are ahead of it."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from fleetcontrol.board.decisions import announce
from fleetcontrol.board.forms import Form, number_field, reason_field
from fleetcontrol.board.pages import form_page
from fleetcontrol.epochs.counter import last_epoch, move_counter, workers_ahead
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT


class CounterForm(Form):
    reason = reason_field()
    past = number_field("Move past epoch", "Leave it empty to move past every worker above.")


@form_page
def counter(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    form = CounterForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            announce(request, move_counter(actor=authority.actor, **form.cleaned_data))
            return redirect("board:overview")
    return form.page(request, "board/counter.html", value=last_epoch(), ahead=workers_ahead(authority)[:100])
