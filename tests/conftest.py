import importlib
import os

import pytest
import torch
from hypothesis import settings

from benchmarks import meter
from tests import phantom, sweep
from tests.phantom.races import assert_no_races

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each run.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.parity")


def pytest_addoption(parser):
    parser.addoption("--sweep-share", metavar="TURN/COUNT", type=sweep.share, help="run only this share of the sweep")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--sweep-share"):
        names = {each.nodeid for each in items if each.get_closest_marker("sweep")}
        left_out = names - sweep.chosen(names, *share)
        config.hook.pytest_deselected(items=[each for each in items if each.nodeid in left_out])
        items[:] = [each for each in items if each.nodeid not in left_out]


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session):
    if not session.config.pluginmanager.hasplugin("dsession"):  # That process only hands out the tests.
        importlib.import_module("tests.preload")


@pytest.fixture(autouse=True, scope="module")
def _frozen():
    meter.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    result = yield
    assert_no_races()
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("phantom") and not phantom.IS_ACTIVE:
        pytest.skip("tests the phantom GPU")
