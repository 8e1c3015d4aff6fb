"""Runs a test twice: as it is, and with a fault in the product that it must catch."""

import pytest

from tests.support.planting import plant


def catches(method, right, wrong):
    """Decorates a test that takes no arguments. The fault is given as for `plant`."""

    def decorate(test):
        @pytest.mark.parametrize("is_faulty", [False, True], ids=["sound", "faulty"])
        def both(monkeypatch, is_faulty):
            if not is_faulty:
                test()
                return
            plant(monkeypatch, method, right, wrong)
            with pytest.raises(AssertionError):
                test()

        return both

    return decorate
