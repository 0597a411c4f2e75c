"""Five tools, and 20 prompts that each have one right call. The prompts and the calls are model-written."""

import json
from typing import Any, NamedTuple


class Prompt(NamedTuple):
    text: str
    name: str
    arguments: dict[str, Any]

    def is_answered_by(self, calls: list[tuple[str, str]]) -> bool:
        """Takes each call's name and JSON arguments. Only the one right call counts, with nothing else."""
        try:
            return [(name, json.loads(text)) for name, text in calls] == [(self.name, self.arguments)]
        except json.JSONDecodeError:
            return False


def _tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


_STRING = {"type": "string"}
_CURRENCY = _STRING | {"description": "ISO 4217 code"}

TOOLS = [
    _tool(
        "get_weather",
        "Get the current weather in a city.",
        city=_STRING,
        unit=_STRING | {"enum": ["celsius", "fahrenheit"]},
    ),
    _tool(
        "convert_currency",
        "Convert money between currencies.",
        amount={"type": "number"},
        source=_CURRENCY,
        target=_CURRENCY,
    ),
    _tool("set_timer", "Start a countdown timer.", seconds={"type": "integer"}),
    _tool("write_file", "Write text to a file.", path=_STRING, text=_STRING),
    _tool(
        "close_tickets",
        "Close support tickets.",
        ids={"type": "array", "items": {"type": "integer"}},
        notify={"type": "boolean", "description": "Whether to email the customers"},
    ),
]


def _weather(text: str, city: str, unit: str) -> Prompt:
    return Prompt(text, "get_weather", {"city": city, "unit": unit})


def _currency(text: str, amount: float, source: str, target: str) -> Prompt:
    return Prompt(text, "convert_currency", {"amount": amount, "source": source, "target": target})


def _timer(text: str, seconds: int) -> Prompt:
    return Prompt(text, "set_timer", {"seconds": seconds})


def _file(text: str, path: str, content: str) -> Prompt:
    return Prompt(text, "write_file", {"path": path, "text": content})


def _tickets(text: str, ids: list[int], notify: bool) -> Prompt:
    return Prompt(text, "close_tickets", {"ids": ids, "notify": notify})


PROMPTS = [
    _weather("What is the weather in Oslo, in Celsius?", "Oslo", "celsius"),
    _weather("How hot is it in Phoenix right now? I think in Fahrenheit.", "Phoenix", "fahrenheit"),
    _weather("Do I need a coat in Tromsø today? Use Celsius.", "Tromsø", "celsius"),
    _weather("Quel temps fait-il à Lyon, en degrés Celsius ?", "Lyon", "celsius"),
    _currency("Convert 250 USD to EUR.", 250, "USD", "EUR"),
    _currency("How many Japanese yen is 19.99 British pounds?", 19.99, "GBP", "JPY"),
    _currency("I have two thousand Swiss francs. What is that in Canadian dollars?", 2000, "CHF", "CAD"),
    _currency("The hotel costs 1,450 Swedish kronor. How much is that in euros?", 1450, "SEK", "EUR"),
    _timer("Set a timer for 45 seconds.", 45),
    _timer("Start a five-minute timer.", 300),
    _timer("My tea needs two and a half minutes. Time it for me.", 150),
    _timer("Count down one hour.", 3600),
    _file("Write the word hello to notes.txt.", "notes.txt", "hello"),
    _file("Save exactly 007 in the file config/agent_id.", "config/agent_id", "007"),
    _file("Create index.html with exactly this content: <b>Hi</b>", "index.html", "<b>Hi</b>"),
    _file('Put exactly this code in main.py: print("a < b")', "main.py", 'print("a < b")'),
    _tickets("Close ticket 4821 and email the customer.", [4821], True),
    _tickets("Close tickets 12, 15 and 31 without notifying anyone.", [12, 15, 31], False),
    _tickets(
        "Tickets 700 through 703 are solved. Close them and let the customers know.",
        [700, 701, 702, 703],
        True,
    ),
    _tickets("Ticket 88 is spam. Close it silently.", [88], False),
]
