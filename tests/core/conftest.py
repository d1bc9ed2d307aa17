import pytest

from tunebook.console import log_to_console


@pytest.fixture(autouse=True)
def console_log():
    log_to_console()
