import random

import pytest

from kvbaton_router.api.errors import ApiError, error_response


@pytest.mark.parametrize("status", [429, 503])
def test_a_refused_burst_is_not_told_to_return_together(status):
    random.seed(0)
    waits = {error_response(ApiError(status, "")).headers["Retry-After"] for _ in range(100)}
    assert waits == {"1", "2", "3", "4"}
