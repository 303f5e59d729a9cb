from tests.federation.conftest import link  # noqa: F401
from tests.fencing.conftest import attach  # noqa: F401
