from hypothesis import HealthCheck, given, settings

from support.pipelines import pipelines


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(case=pipelines())
def test_random_pipelines_give_numpys_bits(check, case):
    check(case, *case.arguments)
