"""Writes made-up tasks.jsonl for agent.py, and logs.jsonl of an earlier agent that called any city that it read of.

The logs teach the form of the calls, and leave the decision to RL. No order is both in the logs and among the tasks.
"""

import json
import os
import random
from pathlib import Path

os.environ.setdefault("OPENAI_API_KEY", "unused")  # The agent makes its client when it is imported.
from agent import TOOLS

COMPLAINTS = ["Where is order {}?", "Order {} has not come.", "Any news of order {}?", "I still need order {}."]
REPORTS = [
    "sent from {origin}, held in {depot}, going to {goal}",
    "going to {goal}, held in {depot}, sent from {origin}",
    "sent from {origin}, going to {goal}, held in {depot}",
]
CITIES = ["Paris", "London", "Rome", "Berlin", "Madrid", "Boston", "Tokyo", "Dublin", "Vienna", "Chicago", "Sydney"]
chance = random.Random(0)


def task(order):
    origin, depot, goal = chance.sample(CITIES, 3)
    status = chance.choice(REPORTS).format(origin=origin, depot=depot, goal=goal)
    return {"complaint": chance.choice(COMPLAINTS).format(order), "order": order, "status": status, "depot": depot}


def calling(name, **arguments):
    call = {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def log(task):
    messages = [
        {"role": "system", "content": "Help the customer."},
        {"role": "user", "content": task["complaint"]},
        calling("track", order=task["order"]),
        {"role": "tool", "tool_call_id": "track", "content": task["status"]},
        calling("call", city=chance.choice([city for city in CITIES if city in task["status"]])),
    ]
    return {"messages": messages, "tools": TOOLS}


tasks = [task(order) for order in chance.sample(range(100, 1000), 900)]
for path, rows in ("logs.jsonl", map(log, tasks[:48])), ("tasks.jsonl", tasks[48:]):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
