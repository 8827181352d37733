import tomllib
import warnings
from pathlib import Path

import pytest

from tracefit.compat import versions


def test_the_range_is_the_one_in_pyproject():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    stated = [f"{name}>={a}.{b},<{c}.{d + 1}" for name, ((a, b), (c, d)) in versions.TESTED.items()]
    assert project["optional-dependencies"]["tested"] == stated


@pytest.mark.parametrize(("version", "count"), [("2.9.1", 1), ("2.10.0+cu128", 0), ("2.14.1", 0), ("2.17.0a0+git1", 1)])
def test_a_version_outside_it_is_named(version, count, monkeypatch):
    monkeypatch.setattr(versions.metadata, "version", {"torch": version, "transformers": "5.27.0"}.get)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        versions.warn_if_untested()
    assert [version in str(each.message) for each in caught] == [True] * count
