"""Every way in which deploy/ starts `tinsmith`, read into one shape."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


@dataclass
class Container:
    name: str
    image: str
    args: list[str]
    env: dict[str, str] = field(default_factory=dict)
    mounts: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)
    """Those that are reached from outside the container."""
    probes: list[str] = field(default_factory=list)
    """As URLs."""
    grace_seconds: int | None = None
    resources: dict[str, dict[str, str]] = field(default_factory=dict)
    """Kubernetes' requests and limits."""
    gpu_mib: int | None = None
    """The least memory of the GPU that it asks for."""


class _Loader(yaml.SafeLoader):
    """Knows Compose's tag for a list that replaces the one before it."""


_Loader.add_constructor("!override", _Loader.construct_sequence)


def _merged(base, patch):
    """As far as the overrides here need it: mappings merge by key, lists of named things by name."""
    if isinstance(base, dict):
        return base | {key: _merged(base.get(key), value) for key, value in patch.items()}
    if isinstance(base, list) and base and isinstance(base[0], dict) and "name" in base[0]:
        return list(_merged(*({item["name"]: item for item in items} for items in (base, patch))).values())
    return patch


def dockerfile(image):
    return (DEPLOY / f"{image}.Dockerfile").read_text()


def in_image(image):
    instructions = dict(re.findall(r"^([A-Z]+) (.*)", dockerfile(image), re.M))
    assert json.loads(instructions["ENTRYPOINT"]) == ["tinsmith"]
    # What the user of a bare image has to give.
    env = {
        "TINSMITH_DATABASE_URL": "postgresql://db/x",
        "TINSMITH_REDIS_URL": "redis://x",
        "TINSMITH_S3_URL": "s3://x/y",
    }
    env |= dict(re.findall(r"(TINSMITH_\w+)=(\S+)", dockerfile(image)))
    ports = list(map(int, instructions["EXPOSE"].split()))
    return Container(f"{image}.Dockerfile", image, json.loads(instructions["CMD"]), env, ports=ports)


def compose_services(*overrides):
    services = {}
    for name in ("compose.yaml", *overrides):
        text = re.sub(r"\$\{\w+:-(.*?)}", r"\1", (DEPLOY / name).read_text())
        own = yaml.load(re.sub(r"\$\{\w+:\?.*?}", "tml-secret", text), _Loader)["services"]
        extended = {
            name: compose_services()[each["extends"]["service"]] for name, each in own.items() if "extends" in each
        }
        services = _merged(services | extended, own)
    return services


def in_compose(*overrides):
    for name, service in compose_services(*overrides).items():
        if "build" in service and "entrypoint" not in service:
            yield Container(
                f"{overrides[-1] if overrides else 'compose.yaml'}:{name}",
                Path(service["build"]["dockerfile"]).stem,
                service["command"],
                {key: value for key, value in service["environment"].items() if value is not None},
                [volume.removesuffix(":ro").split(":")[-1] for volume in service.get("volumes", []) + service["tmpfs"]],
                [int(port.split(":")[-1]) for port in service.get("ports", [])],
                re.findall(r"https?://[^']+", " ".join(service.get("healthcheck", {}).get("test", []))),
                int(service.get("stop_grace_period", "10s").removesuffix("s")),
            )


def kubernetes_objects(overlay):
    """By kind and name."""

    def read(path):
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(path.read_text())}

    folder = DEPLOY / "kubernetes" / overlay
    kustomization = yaml.safe_load((folder / "kustomization.yaml").read_text())
    objects = read(folder.parent / "secrets.example.yaml")
    for resource in kustomization["resources"]:
        objects |= kubernetes_objects(resource[3:]) if resource.startswith("../") else read(folder / resource)
    for patch in kustomization.get("patches", []):
        objects = _merged(objects, read(folder / patch["path"]))
    for generator in kustomization.get("configMapGenerator", []):
        objects["ConfigMap", generator["name"]] = {"data": dict(line.split("=", 1) for line in generator["literals"])}
    return objects


def pods(objects):
    return [each["spec"]["template"] for (kind, _), each in objects.items() if kind == "Deployment"]


def environment_of(container, objects):
    env = {}
    for source in container["envFrom"]:
        if reference := source.get("configMapRef"):
            env |= objects["ConfigMap", reference["name"]]["data"]
        elif ("Secret", (reference := source["secretRef"])["name"]) in objects or not reference.get("optional"):
            env |= objects["Secret", reference["name"]]["stringData"]
    return env | {variable["name"]: variable["value"] for variable in container.get("env", [])}


def _gpu_mib(pod):
    terms = pod.get("affinity", {}).get("nodeAffinity", {}).get("preferredDuringSchedulingIgnoredDuringExecution", [])
    rules = (rule for term in terms for rule in term["preference"]["matchExpressions"])
    return next(
        (int(r["values"][0]) for r in rules if (r["key"], r["operator"]) == ("nvidia.com/gpu.memory", "Gt")), None
    )


def in_kubernetes(overlay):
    objects = kubernetes_objects(overlay)
    for pod in (template["spec"] for template in pods(objects)):
        for container in pod.get("initContainers", []) + pod["containers"]:
            if not container["image"].startswith("tinsmith-"):
                continue
            ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
            probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
            yield Container(
                f"kubernetes/{overlay}:{container['name']}",
                container["image"].removeprefix("tinsmith-"),
                container["args"],
                environment_of(container, objects),
                [mount["mountPath"] for mount in container["volumeMounts"]],
                list(ports.values()),
                [f"{get.get('scheme', 'HTTP').lower()}://pod:{ports[get['port']]}{get['path']}" for get in probes],
                pod.get("terminationGracePeriodSeconds", 30),
                container["resources"],
                _gpu_mib(pod),
            )


def deployed():
    return [
        *in_compose(),
        *in_compose("compose.gpu.yaml"),
        *in_compose("compose.tls.yaml"),
        *in_kubernetes("base"),
        *in_kubernetes("pool"),
        *(each for each in [*in_compose("compose.vllm.yaml"), *in_kubernetes("vllm")] if "VLLM_API_KEY" in each.env),
    ]
