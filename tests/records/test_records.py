"""What must not change: the released signatures and commands, and the interface under its number."""

import json
from pathlib import Path

import pytest

from kitchen_core._machine import discovery
from records import interface, surface

RELEASED = json.loads(Path(__file__).with_name("surface-0.1.0.json").read_text())


def takes_the_same_calls(old, new):
    old, new = old.split(), new.split()
    positional = [word for word in old if not word.startswith(".")]
    is_optional = all("=" in word or "*" in word for word in new if word not in old)
    return new[: len(positional)] == positional and set(old) <= set(new) and is_optional


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("a b=1 d=2 .e=3 .c=2", True),
        ("a d=2 b=1 .c=2", False),
        ("a b=2 .c=2", False),
        ("a b=1", False),
        ("a b=1 .c=2 .d", False),
    ],
)
def test_the_comparison(new, verdict):
    assert takes_the_same_calls("a b=1 .c=2", new) is verdict


def test_every_released_name_takes_the_calls_that_it_took():
    # A default that was changed on purpose. CHANGELOG.md has the upgrade step.
    today = {
        name: text and text.replace("int8_from='auto'", "int8_from=1024")
        for name, text in surface.signatures().items()
    }
    assert RELEASED["signatures"].keys() - today.keys() == set()
    changed = {
        name: (old, today[name])
        for name, old in RELEASED["signatures"].items()
        if old is not None and not takes_the_same_calls(old, today[name])
    }
    assert changed == {}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_released_option_is_there(command):
    assert set(RELEASED["commands"][command]) <= set(surface.commands()[command])


def test_the_interface_changes_only_with_its_number():
    advice = "raise _sdk.INTERFACE and each wheel's copy of it, then run tests/records/interface.py"
    assert interface.describe() == json.loads(interface.RECORD.read_text()), advice
    assert not discovery.skipped
