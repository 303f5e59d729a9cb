import pytest

from tests.promises import BREAKAGES, CHECKOUT, module_with_test


@pytest.mark.parametrize(("promise", "file", "keeps", "breaks"), BREAKAGES, ids=[each[0] for each in BREAKAGES])
def test_each_promise_has_its_test_and_a_breakage_that_still_applies(promise, file, keeps, breaks):
    assert module_with_test(promise).exists()
    assert keeps in (CHECKOUT / "fleetcontrol" / file).read_text()
