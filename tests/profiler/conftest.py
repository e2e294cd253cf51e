import pytest
from fake_clock import FakeClock


@pytest.fixture
def fake_clock():
    with FakeClock().installed() as clock:
        yield clock
