"""Agents for the tests, as users write them. Run as a command, this file is `ask` on the standard library."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.request import Request, urlopen

if __name__ != "__main__":
    import openai

    client, async_client = openai.OpenAI(max_retries=0), openai.AsyncOpenAI()


def say(*texts, model="gpt-4o"):
    messages = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]
    return client.chat.completions.create(model=model, messages=messages, max_tokens=2).choices[0].message.content


def ask(task):
    print("thinking", flush=True)
    return {"reward": say(task["question"]) == task["answer"], "scores": {"pid": os.getpid()}}


async def ask_async(task):
    messages = [{"role": "user", "content": task["question"]}]
    reply = await async_client.chat.completions.create(model="gpt-4o", messages=messages)
    return float(reply.choices[0].message.content == task["answer"])


def answer(task):
    return say(task["question"])


def straggle(task):
    """It leaves a thread that is waiting for a reply."""
    threading.Thread(target=say, args=["wait"]).start()
    say("release")
    return {"reward": 1, "scores": {"pid": os.getpid()}}


def misbehave(task):
    how = task["how"]
    if how == "before":
        raise KeyError("setting")
    if how == "caught":
        try:
            say("break")
        except openai.APIError:
            return 0
    say(how)
    if how == "hang":
        child = subprocess.Popen(["sleep", "600"])
        Path(task["pids"]).write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)
    if how == "die":
        os._exit(3)
    if how == "offline":
        raise RuntimeError("no database") from ConnectionRefusedError()
    while how == "loop":
        say("again")
    return json.loads(how)


def digits(task):
    """Two turns, and a rewritten history. It fails on a Q, and its rewards are negative."""
    first = say(task["question"])
    if "Q" in first:
        raise ValueError("a bad argument")
    say(task["question"], first, "and?")
    say("sum up")
    return {"reward": first.isdigit() - 2, "success": first.isdigit()}


def overflow(task):
    if not (first := say(task["question"])).isdigit() and task["split"] == "train":
        say(task["question"], first, "x" * 1000)
    return 1


def duel(task):
    """One role is paid for a digit, and the other, far more, for an X."""
    one, two = say("a?", model="one"), say("b?", model="two")
    say("c?", model="user")
    return {"reward": {"one": one.isdigit(), "two": 10 + (two == "X")}}


if __name__ == "__main__":
    task = json.load(sys.stdin)
    body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": task["question"]}]}).encode()
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body)) as reply:
        said = json.load(reply)["choices"][0]["message"]["content"]
    child = subprocess.Popen(["sleep", "600"])
    secrets = sum("secret" in value for value in os.environ.values())
    print("{ begun")
    print(json.dumps({"success": said == task["answer"], "scores": {"secrets": secrets, "pid": child.pid}}, indent=1))
    print("done in", 3)
