"""The manual's lists are those of the code."""

import list_operators
import pytest
from harness import Machine, randn
from kiln import _options


def test_list_of_operators_is_current():
    assert list_operators.PAGE.read_text() == list_operators.render()


def test_every_mode_and_option_is_listed():
    page = list_operators.PAGE.with_name("options.md").read_text()
    assert not [
        name
        for name in (*_options.MODES, *_options.HONOURED, *_options.ACCEPTED)
        if f"`{name}`" not in page
    ]


@pytest.mark.parametrize(
    "settings",
    [
        *({"mode": mode} for mode in _options.MODES),
        {"options": dict.fromkeys([*_options.HONOURED, *_options.ACCEPTED], True)},
    ],
)
def test_every_mode_and_option_is_taken(settings):
    x = randn(3)
    assert Machine("cpu").compile(lambda y: y * 2, **settings)(x).equal(x * 2)
