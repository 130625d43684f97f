"""Writes made-up orders.jsonl for agents.py. The held-out orders are for items that no training order names."""

import json
import random
from pathlib import Path

ITEMS = {
    "train": "nails bolts lids pipes gears pins ropes cups bowls lamps boxes chairs keys hooks bells boots maps pens",
    "validation": "springs plates gloves brushes candles wheels",
    "test": "screws spoons towels buckets ladders mirrors baskets chains",
}
MESSAGES = ["This is {name}. Please send {item}.", "We need {item}, says {name}.", "Can {name} get some {item} soon?"]
NAMES = ["Ana", "Ben", "Chen", "Dara", "Emil", "Omar"]

rows = [
    {"message": message.format(name=name, item=item), "item": item, "split": split}
    for split, items in ITEMS.items()
    for item in items.split()
    for message in MESSAGES
    for name in NAMES
]
random.Random(0).shuffle(rows)
Path("orders.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
