"""The plain manifest of `make dist` installs a working operator without Helm."""

import re

import pytest

from e2e.cluster import EXAMPLES, ROOT, SMALL, Service, example, run


@pytest.fixture
def cluster(empty, tmp_path):
    if empty.kubectl("get", "crd", "rankservices.rankplane.dev", check=False).returncode == 0:
        pytest.skip("The cluster has the CRDs already, and this test would delete them.")
    run(ROOT / "charts/package", tmp_path, "placeholder")
    manifest = tmp_path / "rankplane.yaml"
    manifest.write_text(re.sub(r"placeholder:[0-9.]+", empty.image, manifest.read_text()))
    kubectl = ("kubectl", "--context", empty.context)
    run(*kubectl, "apply", "-f", manifest)
    empty.kubectl(
        "wait", "--for=condition=Established", "crd/rankservices.rankplane.dev", "crd/modelbundles.rankplane.dev"
    )
    yield empty
    empty.clear()
    run(*kubectl, "delete", "-f", manifest)


def test_the_plain_manifest_installs_an_operator_that_serves_the_example(cluster):
    cluster.kubectl("apply", "-f", EXAMPLES / "bundles.yaml")
    cluster.apply(example("shop.yaml", **SMALL) | {"metadata": {"name": "plain"}})
    assert Service(cluster, "plain").wait_for_phase("Ready").stable.name == "ctr-v1"
