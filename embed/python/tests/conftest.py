import os

import pytest

import nearwire

pytest.register_assert_rewrite(
    "cards", "collecting", "distributing", "ranks", "simulated", "traffic", "views"
)

for name in [name for name in os.environ if name.startswith("NEARWIRE_")]:
    del os.environ[name]


@pytest.fixture
def ep():
    """An endpoint that talks to itself."""
    with nearwire.open() as endpoint:
        yield endpoint
