"""A test of a hazard runs twice: as the product is, and with the remedy patched out, where it must fail."""

import pytest

from hasched_raft import Timing
from tests.raft.cluster import Violation, simulate

# A leader that is cut off goes on believing in itself, as one that was paused does.
STUBBORN = Timing(quorum=600)


def hazard(*patches, shows, names="abc", **options):
    """Turn a scenario into such a test. Each patch is (owner, attribute, replacement); `shows` matches the failure."""

    def decorate(scenario):
        @pytest.mark.parametrize("remedy", ["in place", "removed"])
        def test(remedy, monkeypatch):
            if remedy == "in place":
                simulate(scenario, names, **options)
                return
            for patch in patches:
                monkeypatch.setattr(*patch)
            with pytest.raises(Violation, match=shows):
                simulate(scenario, names, **options)

        test.__doc__ = scenario.__doc__
        return test

    return decorate


def always(value):
    return lambda *args, **kwargs: value
