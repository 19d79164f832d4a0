import os

import pytest

from support.hosts.desk import HOSTS, Desk


def pytest_collection_modifyitems(config, items):
    """HOSTS="codex gemini" leaves out the tests of other hosts, by their `host` parameter or `hosts` mark."""
    chosen = set(os.environ.get("HOSTS", "").split() or HOSTS)
    left_out = [item for item in items if not _hosts_of(item) <= chosen]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        item.add_marker(pytest.mark.timeout(600))  # several hosts start in one test


def _hosts_of(item):
    hosts = {host for mark in item.iter_markers("hosts") for host in mark.args}
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return hosts | ({params.get("host")} & HOSTS.keys())


@pytest.fixture(params=HOSTS)
def host(request):
    return request.param


@pytest.fixture
def desk(server, tmp_path, monkeypatch):
    with Desk(tmp_path / "user", ACMI_REDIS_URL=server.url, ACMI_EMBEDDING_MODEL="off") as desk:
        monkeypatch.chdir(desk.home)  # so that commands are in no project
        yield desk
