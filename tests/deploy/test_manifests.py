"""The files in deploy/ are valid and consistent. deploy/checks/ runs them in a virtual machine."""

import json
import re
import tomllib
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml
from harness import ROOT, Server

DEPLOY = ROOT / "deploy"
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for path in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
}
STATEFUL_SET = MANIFESTS["StatefulSet", "cellblock"]["spec"]
POD = STATEFUL_SET["template"]["spec"]
(CONTAINER,) = POD["containers"]
CONFIG_TEXT = MANIFESTS["ConfigMap", "cellblock"]["data"]["cellblock.toml"]
CONFIG = tomllib.loads(CONFIG_TEXT)


@pytest.mark.parametrize("version", ["1.33", "1.37"])
def test_the_manifests_match_the_schemas(version):
    for manifest in MANIFESTS.values():
        assert kubernetes_validate.validate(manifest, version, strict=True) == version
    invalid_manifest = {
        **MANIFESTS["StatefulSet", "cellblock"],
        "spec": {**STATEFUL_SET, "replica": 3},
    }
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(invalid_manifest, version, strict=True)


def test_the_peers_match_the_pods():
    port = CONTAINER["ports"][0]["containerPort"]
    assert CONFIG["listen"] == f"0.0.0.0:{port}"
    assert CONFIG["http"]["peers"] == [
        f"http://cellblock-{node}.{STATEFUL_SET['serviceName']}:{port}"
        for node in range(STATEFUL_SET["replicas"])
    ]
    headless = MANIFESTS["Service", STATEFUL_SET["serviceName"]]["spec"]
    assert headless["clusterIP"] == "None" and headless["publishNotReadyAddresses"]
    labels = STATEFUL_SET["template"]["metadata"]["labels"]
    budget = MANIFESTS["PodDisruptionBudget", "cellblock"]["spec"]
    assert headless["selector"] == MANIFESTS["Service", "cellblock"]["spec"]["selector"] == labels
    assert budget["selector"]["matchLabels"] == STATEFUL_SET["selector"]["matchLabels"] == labels


def test_the_configuration_matches_the_pod():
    assert CONFIG["drain_s"] * 2 < POD["terminationGracePeriodSeconds"]
    mounts = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
    (claim,) = STATEFUL_SET["volumeClaimTemplates"]
    assert CONFIG["data_dir"].startswith(mounts[claim["metadata"]["name"]] + "/")
    image = (DEPLOY / "container/Dockerfile").read_text()
    assert f"CELLBLOCK_CONFIG={mounts['configuration']}/cellblock.toml" in image
    assert "USER {runAsUser}:{runAsGroup}".format(**POD["securityContext"]) in image


def test_the_config_map_starts_a_server():
    env = {"CELLBLOCK_NODE": "1", "CELLBLOCK_SIGNING_KEY": "k" * 32}
    assert {variable["name"] for variable in CONTAINER["env"]} == {*env, "CELLBLOCK_TOKEN"}
    # The other peers' hostnames do not resolve here, so the test uses only this node's session.
    with Server("--pool", "0", config=CONFIG_TEXT, env=env) as server:
        assert server.http.get(CONTAINER["readinessProbe"]["httpGet"]["path"]).status_code == 200
        with server.session() as session:
            assert session.value("6 * 7") == "42"
            node_host = urlsplit(CONFIG["http"]["peers"][1]).netloc
            for name in [node_host, "cellblock", "cellblock.default.svc.cluster.local:8700"]:
                assert session.call("GET", headers={"Host": name}).status_code == 200
            assert session.call("GET", headers={"Host": "other.example"}).status_code == 403


def test_compose_and_kubernetes_select_the_apparmor_profile():
    """`unconfined` processes get no capabilities in a user namespace on Ubuntu 24.04 and later."""
    profile = (DEPLOY / "apparmor/cellblock").read_text()
    name, rules = re.search(r"^profile (\S+) [^\n]* \{$(.*)^\}", profile, re.M | re.S).groups()
    assert "userns," in rules.split()
    service = yaml.safe_load((DEPLOY / "container/compose.yaml").read_text())["services"][
        "cellblock"
    ]
    assert f"apparmor=${{CELLBLOCK_APPARMOR_PROFILE:-{name}}}" in service["security_opt"]
    expected = {"type": "Localhost", "localhostProfile": name}
    assert CONTAINER["securityContext"]["appArmorProfile"] == expected


def test_the_dockerfile_uses_the_required_rust_version():
    manifest = tomllib.loads((ROOT / "Cargo.toml").read_text())
    version = manifest["workspace"]["package"]["rust-version"]
    assert f"/rust:{version}-" in (DEPLOY / "container/Dockerfile").read_text()


def test_compose_names_files_that_exist():
    directory = DEPLOY / "container"
    service = yaml.safe_load((directory / "compose.yaml").read_text())["services"]["cellblock"]
    assert (directory / service["build"]["context"] / service["build"]["dockerfile"]).is_file()
    (profile,) = (option for option in service["security_opt"] if option.startswith("seccomp="))
    profile = json.loads((directory / profile.removeprefix("seccomp=")).read_text())
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
