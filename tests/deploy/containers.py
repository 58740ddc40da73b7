"""The containers that the Dockerfile, the Compose file and the Kubernetes manifests describe.

Reads as much of each format as these files use, so that the tests need none of the three tools.
"""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
KUBERNETES = ROOT / "deploy" / "kubernetes"
HAPROXY_CONFIG = ROOT / "deploy" / "haproxy.cfg"
ROLES = ("gateway", "prefill", "decode")


@dataclass(frozen=True)
class Container:
    """`args` follow `kvrelay`, and `env` includes the image's own."""

    args: list
    env: dict


def image_instructions(keyword):
    """The arguments of each such instruction in the Dockerfile's last stage."""
    text = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{keyword} (.*)", text.rpartition("\nFROM ")[2], re.MULTILINE)


def image_container():
    pairs = (pair for line in image_instructions("ENV") for pair in shlex.split(line))
    env = dict(pair.split("=", 1) for pair in pairs)
    del env["PATH"]
    return Container(json.loads(image_instructions("CMD")[-1]), env)


def compose_services():
    """As Compose reads them when no variable is set."""
    text = (ROOT / "docker-compose.yml").read_text()
    return yaml.safe_load(re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", text))["services"]


def compose_container(name):
    service = compose_services()[name]
    env = {key: value for key, value in service["environment"].items() if value is not None}
    return Container(service["command"], image_container().env | env)


def manifests(kind):
    """The base's resources of one kind, by name, as they are written."""
    files = _read("base/kustomization.yaml")[0]["resources"]
    found = (resource for file in files for resource in _read(f"base/{file}"))
    return {each["metadata"]["name"]: each for each in found if each["kind"] == kind}


def pod(role, *components):
    """A role's pod spec, with the base's patch and those of `components`."""
    patches = _read("base/every-pod.yaml")
    for name in components:
        listed = _read(f"components/{name}/kustomization.yaml")[0]["patches"]
        patches += [yaml.safe_load(each["patch"]) for each in listed]
    deployment = manifests("Deployment")[role]
    for patch in patches:
        deployment = _merged(deployment, patch)
    return deployment["spec"]["template"]["spec"]


def pod_container(spec):
    """One of a pod's containers, with a stand-in for each secret and field of the pod."""
    generated = _read("base/kustomization.yaml")[0]["configMapGenerator"]
    literals = {each["name"]: each["literals"] for each in generated}
    env = image_container().env
    for source in spec.get("envFrom", ()):
        env |= dict(pair.split("=", 1) for pair in literals[source["configMapRef"]["name"]])
    env |= {each["name"]: each.get("value", "stand-in") for each in spec.get("env", ())}
    args = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], arg) for arg in spec["args"]]
    return Container(args, env)


def _read(path):
    return list(yaml.safe_load_all((KUBERNETES / path).read_text()))


def _merged(base, patch):
    """A strategic merge: mappings by key, and lists of named things by name."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: _merged(base.get(key), value) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(patch[0], dict):
        named = ({each["name"]: each for each in items} for items in (base, patch))
        return list(_merged(*named).values())
    return patch
