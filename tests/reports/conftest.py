import pytest


@pytest.fixture
def frontend():
    return "proxy"
