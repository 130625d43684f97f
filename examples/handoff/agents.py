"""Two roles: a clerk passes an order on in a short note, and a packer who sees only the note names the item."""

import re

from openai import AsyncOpenAI

client = AsyncOpenAI()


async def ask(role, question, max_tokens):
    messages = [{"role": "system", "content": f"You are a {role}."}, {"role": "user", "content": question}]
    reply = await client.chat.completions.create(model=role, messages=messages, max_tokens=max_tokens)
    return reply.choices[0].message.content or ""


def names(text, item):
    return item in re.findall(r"\w+", text.lower())


async def run(task):
    """The clerk earns half for a note that names the item, and half if the packer then gets it right."""
    note = await ask("clerk", f"{task['message']}\nWhat is ordered?", max_tokens=6)
    packed = names(await ask("packer", f"Note: {note}\nWhat is ordered?", max_tokens=6), task["item"])
    return {"reward": {"clerk": (names(note, task["item"]) + packed) / 2, "packer": packed}, "success": packed}
