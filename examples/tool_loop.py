"""Let a model call Python functions: python examples/tool_loop.py "Which weekday is 2031-03-14?" [MODEL]."""

import sys
from datetime import date

import gemmule


def weekday(day: date) -> str:
    """Find the day of the week of a date.

    Args:
        day: Such as 2024-12-31.
    """
    return f"{day} is a {day:%A}."


question, *source = sys.argv[1:]
with gemmule.load(*source or ["HuggingFaceTB/SmolLM2-135M-Instruct"]) as model:
    # So small a model would sooner guess than call. A larger one needs no tool_choice.
    run = model.run_tools(question, [weekday], tool_choice="required", max_rounds=3, max_tokens=60)

for message in run.messages:
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls", [])]
    print(f"{message['role']}:", *calls or [message["content"]])
