"""Runs one task through Pydantic AI, and prints the outcome as JSON.

The arguments are a URL, a model and a task. `independent` takes three calls in any order. In `chained`, each
tool needs an id that only the one before it gives. The agent has the library's default settings, which send
no traces anywhere.
"""

import json
import sys
from typing import Any

from pydantic_ai import Agent, AgentRunError, UsageLimits, capture_run_messages
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

EMAIL, CUSTOMER, ORDER, CITY = "mira@example.com", "C-4172", "O-90315", "Leipzig"
CITIES = {ORDER: CITY, "O-11248": "Porto", "O-57702": "Tampere"}
# Each task's prompt, and what a right answer names.
TASKS = {
    "independent": (f"In which cities are the orders {', '.join(CITIES)} right now?", [*CITIES.values()]),
    "chained": (f"In which city is the latest order of the customer {EMAIL} right now?", [CITY]),
}
CHAINED_INSTRUCTIONS = "Call one tool, and wait for its result before the next. Never guess an id."
MOST_REQUESTS = 8


def find_customer(email: str) -> dict[str, str]:
    """Look up a customer's id by their email address."""
    return {"customer_id": CUSTOMER} if email == EMAIL else _not_found("customer", email)


def latest_order(customer_id: str) -> dict[str, str]:
    """Get the id of a customer's latest order."""
    return {"order_id": ORDER} if customer_id == CUSTOMER else _not_found("customer", customer_id)


def track_order(order_id: str) -> dict[str, str]:
    """Get the city that an order is in now."""
    return {"city": CITIES[order_id]} if order_id in CITIES else _not_found("order", order_id)


def _not_found(kind: str, key: str) -> dict[str, str]:
    """Raising `ModelRetry` instead would end the run at a tool's second wrong id."""
    return {"error": f"There is no {kind} {key!r}."}


def run(url: str, model: str, task: str) -> dict[str, Any]:
    (prompt, cities), instructions = TASKS[task], CHAINED_INSTRUCTIONS if task == "chained" else None
    provider = OpenAIProvider(base_url=url, api_key="none")
    tools = [find_customer, latest_order, track_order]
    agent = Agent(OpenAIChatModel(model, provider=provider), instructions=instructions, tools=tools)
    with capture_run_messages() as messages:
        try:
            answer = agent.run_sync(prompt, usage_limits=UsageLimits(request_limit=MOST_REQUESTS)).output
            outcome = {"is_right": all(city in answer for city in cities), "answer": answer}
        except AgentRunError as error:
            outcome = {"is_right": False, "error": str(error)}
    replies = [message for message in messages if message.kind == "response"]
    return outcome | {
        "calls": [[(call.tool_name, call.args) for call in reply.tool_calls] for reply in replies],
        "output_tokens": [reply.usage.output_tokens for reply in replies],
    }


if __name__ == "__main__":
    print(json.dumps(run(*sys.argv[1:])))
