import pytest

# On Python 3.15, Hypothesis warns of its own generator in the first property test of a process.
warnings_fail = pytest.mark.filterwarnings("error", "ignore:It looks like `register_random`")
