"""A shop's support agent, on the plain OpenAI client. It tracks a customer's order, and calls the depot that has it."""

import json

from openai import OpenAI

client = OpenAI()


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("track", "Where an order is.", order={"type": "integer"}),
    tool("call", "Call a depot.", city={"type": "string"}),
]


def run(task):
    """Returns 1 if the agent tracked the right order and then called the depot that holds it."""
    messages = [{"role": "system", "content": "Help the customer."}, {"role": "user", "content": task["complaint"]}]
    tracked = False
    for _ in range(3):
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS, max_tokens=40)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            arguments = json.loads(call.function.arguments)
            if call.function.name == "call":
                return float(tracked and arguments["city"] == task["depot"])
            found = arguments["order"] == task["order"]
            tracked |= found
            result = task["status"] if found else "No such order."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0
