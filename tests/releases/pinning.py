"""Makes a release's fixtures. `__main__` runs it in that release's tree, so every import here is the release's own."""

import json
import re
import shutil
import socket
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import tinsmith
from tests.releases import files, filling, going_on, layers, recipes, stores
from tests.support.clusters import fresh_environment
from tests.support.models import save_tiny_model
from tinsmith_service.local.backing import Backing


def pin_embedded(out):
    (folder := out / "embedded").mkdir()
    with stores.embedded_on(Path("home").absolute(), *filling.OPTIONS) as service:
        files.write(service, out / "files")
        commands = recipes.begin(service)
        names = filling.fill(service)
        stores.pack_embedded(service.home, folder)
    shutil.copytree("recipes", folder / "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.rmtree("recipes")
    service = stores.embedded_on(stores.unpack_embedded(folder, Path("copy").absolute()))
    filling.check(service.store, names)
    with service:
        record = _go_on(service, names)
        resumed = {name: {"command": c, "values": recipes.resume(service, c)} for name, c in commands.items()}
    _write(folder, record | {"recipes": resumed})


def pin_cluster(out, backing):
    (folder := out / "cluster").mkdir()
    places = fresh_environment(backing)
    with stores.cluster_on(backing, places, Path("logs").absolute(), *filling.OPTIONS) as cluster:
        names = filling.fill(cluster)
        stores.pack_cluster(places, folder)
    cluster = stores.cluster_on(backing, stores.unpack_cluster(folder, backing), Path("later-logs").absolute())
    filling.check(cluster.store, names)
    with cluster:
        _write(folder, _go_on(cluster, names))


def _go_on(service, names):
    with going_on.User(service, names) as user:
        lists = going_on.lists(user)
        return {"names": names, "lists": lists, "parts": {name: part(user) for name, part in going_on.PARTS.items()}}


def _write(folder, record):
    """With a line for each list of numbers."""
    text = re.sub(r"\[[-+.e\d,\s]+\]", lambda found: " ".join(found[0].split()), json.dumps(record, indent=1))
    (folder / "recorded.json").write_text(text + "\n")


def _require_no_trace_of_this_machine(out):
    traces = [f"{tempfile.gettempdir()}/", sys.prefix, f"{Path.home()}/", f"{socket.gethostname()}-"]
    for path in filter(Path.is_file, out.rglob("*")):
        for content in stores.unpacked(path).values() if path.suffix == ".xz" else [path.read_bytes()]:
            for trace in map(str.encode, traces):
                assert trace not in content and trace.hex().encode() not in content, f"{path} holds {trace}"


def main(out):
    assert Path(tinsmith.__file__).is_relative_to(Path.cwd())
    (out / "files").mkdir(parents=True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny_model("llama", out / stores.MODEL, **sizes)
    with tempfile.TemporaryDirectory() as work, chdir(work):
        shutil.copytree(out / stores.MODEL, stores.MODEL)
        _write(out / "layers", layers.write(out / "layers"))
        pin_embedded(out)
        with tempfile.TemporaryDirectory() as servers, Backing(Path(servers)) as backing:
            pin_cluster(out, backing)
    _write(out / "files", {name: read(out / "files" / name) for name, read in files.READERS.items()})
    _require_no_trace_of_this_machine(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
