from fleetcontrol.board.forms import Form
from fleetcontrol.logins.throttle import Throttled


def test_a_form_that_is_throttled_says_when_to_try_again(rf):
    form = Form({})
    with form.catching_refusals():
        raise Throttled("Wait.", seconds=90)
    page = form.page(rf.get("/"), "board/parts/form_errors.html")
    assert (page.status_code, page["Retry-After"]) == (429, "90")
