import pytest

from support.configurations import CONFIGURATIONS


@pytest.fixture(params=CONFIGURATIONS, ids=lambda each: each.name, scope="session")
def configuration(request):
    return request.param
