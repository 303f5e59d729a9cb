"""From an empty board to a first worker."""

from django.http import HttpRequest, HttpResponse

from fleetcontrol.audit.writing import write
from fleetcontrol.board.forms import Form, name_field
from fleetcontrol.board.manage.tokens import show_token
from fleetcontrol.board.pages import form_page
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.scopes.tree import add_scope


class FirstScopeForm(Form):
    name = name_field("Name of the scope", "Such as fleet:research. A slash nests one: fleet:research/crawlers.")


@form_page
def start(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = FirstScopeForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            with write():
                scope = add_scope(actor=authority.actor, **form.cleaned_data)
                issued = add_scope_token(actor=authority.actor, kind=TokenKind.JOIN, scope=scope.name)
            return show_token(request, *issued)
    return form.page(request, "board/manage/start.html")
