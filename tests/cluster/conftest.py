# SPDX-License-Identifier: Apache-2.0
"""Starts a cluster and installs the chart, once for all the tests here that this process runs.

Many tests stop a node or the operator, so a cluster runs one test at a time. Under pytest-xdist, each worker
has a cluster of its own, and `--dist=loadfile` keeps a module's tests together and in order.
"""

import os
import secrets
from pathlib import Path

import pytest
from filelock import FileLock

from hack.testcluster import layout, lifecycle, tools
from hack.testcluster.commands import run
from hack.testcluster.machine import CONTROL
from tests.support.cluster import OPERATOR, Namespace, install_chart
from tests.support.models import smollm2

# These modules start first, in this order, so that no worker is left alone with a long one at the end.
# Those that compute most (monitoring, profile and qualification) do not start together.
_LONGEST = [
    *("monitoring", "outages", "gateway", "profile", "lifecycle", "recovery", "qualification"),
    *("preflight", "nodes", "model_cache", "reboot", "health"),
]


def pytest_collection_modifyitems(items):
    places = [place for place, item in enumerate(items) if item.path.is_relative_to(Path(__file__).parent)]
    ours = sorted((items[place] for place in places), key=_start_order)
    for place, item in zip(places, ours, strict=True):
        items[place] = item
        item.add_marker(pytest.mark.cluster)
        item.add_marker(pytest.mark.filterwarnings("ignore:deprecated"))  # openai's text completions
        item.add_marker(pytest.mark.timeout(1500, func_only=True))  # Building the images is slow.


def _start_order(item):
    subject = item.path.stem.removeprefix("test_")
    return _LONGEST.index(subject) if subject in _LONGEST else len(_LONGEST)


@pytest.fixture(scope="package", autouse=True)
def cluster(testrun_uid):
    """A cluster that was started by hand is used as it is, with the images that it has, and left running."""
    if obstacle := tools.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No cluster: {obstacle}.")
    smollm2()  # The mirror serves it from this machine's cache.
    is_ours = not CONTROL.is_up or bool(os.environ.get("CI") or os.environ.get("PYTEST_XDIST_WORKER"))
    try:
        if is_ours:
            lifecycle.down()
            _prepare_once(testrun_uid)
            lifecycle.up(node_count=2, with_images=True)
        OPERATOR.create("restricted")
        install_chart()
        yield
    finally:
        if is_ours:
            lifecycle.down()


def _prepare_once(run_id):
    """The first worker of a run builds the images, and the others wait for it."""
    last_run = layout.HOME / "last-test-run"
    with FileLock(last_run.with_suffix(".lock")):
        if not last_run.exists() or last_run.read_text() != run_id:
            lifecycle.prepare()
            last_run.write_text(run_id)


@pytest.fixture(scope="module")
def default_timers(cluster):
    """For a module that tests how soon the operator acts as users install it."""
    install_chart(timers={})
    yield
    install_chart()


def _temporary_namespace(security_level):
    namespace = Namespace(f"test-{secrets.token_hex(3)}").create(security_level)
    yield namespace
    run("kubectl", "delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture(scope="module")
def namespace(cluster):
    """A namespace that enforces the `restricted` Pod Security level."""
    yield from _temporary_namespace("restricted")


@pytest.fixture(scope="module")
def privileged_namespace(cluster):
    yield from _temporary_namespace("privileged")
