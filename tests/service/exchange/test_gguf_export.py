"""`checkpoint export --gguf`, from a service to the programs that run the file."""

import os
import shutil
import subprocess
import sys

import gguf
import pytest

import tinsmith
from tests.support.commands import tinsmith_command
from tests.support.gguf_runners import llama_server, ollama_server, program
from tests.support.hub import NAME, Hub
from tests.support.manual import commands, samples
from tests.support.models import EOS, SMOL, VOCAB, save_tiny_model
from tests.support.services import PROBE, Service, probe, train

pytestmark = pytest.mark.slow


def order(part):
    return [{"role": "user", "content": f"Send me {part}."}]


def test_llama_cpp_and_ollama_give_the_greedy_reply_of_a_trained_smollm2_and_stop(tmp_path):
    asked, greedy = order("hinges"), tinsmith.SamplingParams(max_tokens=24, temperature=0)
    with Service(SMOL, tmp_path / "home") as service, service.client() as client:
        trainer = client.create_lora_training_client(SMOL, rank=8, seed=0)
        tokenizer = trainer.get_tokenizer()
        chats = [[*order(part), {"role": "assistant", "content": f"ORDER {part}; done"}] for part in ("nails", "bolts")]
        data = [datum for chat in chats for datum in tinsmith.datums_from_messages(tokenizer, chat)]
        for _ in range(8):
            trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(tinsmith.AdamParams(learning_rate=1e-3)).result()
        path, prompt = trainer.save_weights_for_sampler("s").result().path, tinsmith.chat_prompt(tokenizer, asked)
        samplers = client.create_sampling_client(path), client.create_sampling_client(base_model=SMOL)
        ours, untrained = (sampler.sample(prompt, 1, greedy).result().sequences[0] for sampler in samplers)
        tinsmith_command(service, "checkpoint", "export", path, tmp_path / "out", "--gguf")
    reply = tinsmith.message_from_sample(tokenizer, asked, ours)["content"]
    assert reply.startswith("ORDER") and ours.stop_reason == "stop" and ours.tokens != untrained.tokens

    with llama_server(tmp_path / "out/model.gguf") as server:
        answer = server.call("v1/chat/completions", messages=asked, temperature=0, max_tokens=24)
    [choice], usage = answer["choices"], answer["usage"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (reply, "stop")
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt.length, len(ours.tokens))

    with ollama_server(tmp_path / "ollama") as server:
        server.create("orders", tmp_path / "out/Modelfile")
        answer = server.chat("orders", asked)
    assert (answer["message"]["content"], answer["done_reason"]) == (reply, "stop")
    assert answer["prompt_eval_count"] == prompt.length
    shutil.rmtree(tmp_path)  # It holds the model twice.


def test_the_guide(new_run, service, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = train(new_run(), [1]).save_state("s").result().path
    lines = samples("guides/ship.md", "sh", service).replace("tinsmith://RUN/weights/NAME", path).splitlines()
    for arguments in commands("\n".join(line for line in lines if line.startswith("tinsmith "))):
        tinsmith_command(service, *arguments)
    exec(samples("guides/ship.md", "python", service), {})
    assert capsys.readouterr().out.strip()
    [(name, source, smaller, kind)] = [line.split() for line in lines if line.startswith("llama-quantize ")]
    subprocess.run([program(name), source, smaller, kind], check=True, capture_output=True)
    with llama_server(smaller) as server:
        assert server.stops_at(EOS)


def test_a_file_goes_beside_others_and_overwrites_none(new_run, command, tmp_path):
    trainer = train(new_run(), [1])
    path = trainer.save_state("s").result().path
    for name in ("README.md", "taken.md"):
        (tmp_path / name).write_text("mine")
    written = command("export", path, tmp_path / "tin 1.gguf", "--gguf", "--json")
    assert written == {"folder": str(tmp_path), "files": ["tin 1.Modelfile", "tin 1.gguf", "tin 1.md"]}
    with llama_server(tmp_path / "tin 1.gguf") as server:
        assert server.next_logprobs(PROBE[:-1], VOCAB)[PROBE[-1]] == pytest.approx(probe(trainer)[-1], abs=1e-3)
    fields = gguf.GGUFReader(tmp_path / "tin 1.gguf").fields
    assert fields["general.description"].contents() == (tmp_path / "tin 1.md").read_text()
    assert str(tmp_path.parent).encode() not in (tmp_path / "tin 1.gguf").read_bytes()

    assert "already holds 'tin 1.gguf'" in command("export", path, tmp_path / "tin 1.gguf", "--gguf", fail=True)
    assert "already holds 'taken.md'" in command("export", path, tmp_path / "taken.gguf", "--gguf", fail=True)
    assert "(--gguf)" in command("export", path, tmp_path / "forgot.gguf", fail=True)
    assert "must be one of" in command("export", path, tmp_path / "new", "--merge", "--dtype=q8_0", fail=True)
    assert {file.name for file in tmp_path.iterdir()} == {"README.md", "taken.md", *written["files"]}
    assert {(tmp_path / name).read_text() for name in ("README.md", "taken.md")} == {"mine"}


def test_the_sdk_gives_the_files_path(new_run, client, tmp_path):
    path = new_run().save_state("s").result().path
    file = client.create_rest_client().export_checkpoint(path, tmp_path, gguf=True, dtype="q8_0").result()
    assert file == tmp_path / "model.gguf"
    assert gguf.GGUFReader(file).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0


def test_a_refusal_leaves_nothing(new_run, command, tmp_path, monkeypatch):
    out, path = tmp_path / "new/model.gguf", new_run().save_state("s").result().path
    scoring = new_run(scalar_head=True).save_state("s").result().path
    assert "has a scalar head" in command("export", scoring, out, "--gguf", fail=True)
    other = save_tiny_model("llama", tmp_path / "other", intermediate_size=40)
    assert "does not fit" in command("export", path, out, "--gguf", "--base-model", other, fail=True)
    monkeypatch.setattr("tinsmith.extras.find_spec", lambda name: None)
    assert "'.[gguf]'" in command("export", path, out, "--gguf", fail=True)
    assert not out.parent.exists()


def test_another_family_is_refused_before_its_weights_are_fetched(new_run, service, tmp_path):
    path = new_run().save_state("s").result().path
    with Hub() as hub:
        hub.push(save_tiny_model("gpt2", tmp_path / "gpt2"))
        environment = hub.environment(tmp_path / "hf") | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
        command = [sys.executable, "-m", "tinsmith", "checkpoint", "export", path, tmp_path / "out", "--gguf"]
        environment = os.environ | environment | {"HF_HUB_OFFLINE": "0"}
        ran = subprocess.run([*command, "--base-model", NAME], env=environment, capture_output=True, text=True)
    assert ran.returncode and "its family is gpt2" in ran.stderr
    fetched = {file.name for file in (tmp_path / "hf").glob("**/snapshots/*/*")}
    assert "config.json" in fetched and "model.safetensors" not in fetched
