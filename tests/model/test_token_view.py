import itertools

import pytest

from kvbaton.executor.token_view import TokenView


@pytest.mark.parametrize("draft_tokens", [[], [8, 9]])
def test_a_view_reads_as_the_list_that_it_stands_for(draft_tokens):
    tokens = [1, 2, 3, 4]
    view, expected = TokenView(tokens, 1, 4, draft_tokens), [2, 3, 4, *draft_tokens]
    tokens.append(5)
    assert list(view) == expected
    assert view == expected
    assert view != tokens
    assert [view[i] for i in range(-len(view), len(view))] == 2 * expected
    bounds = [None, *range(-6, 7)]
    for start, stop, step in itertools.product(bounds, bounds, [None, 2, -1]):
        assert view[start:stop:step] == expected[start:stop:step]
    with pytest.raises(IndexError):
        view[len(view)]
