"""An agent on the openai package, which joins the team's pool through the gateway.

MODEL_API_KEY=... python examples/agent.py
"""

import os

from openai import OpenAI, omit

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:7413/v1"),
    api_key=os.environ["MODEL_API_KEY"],
    # Optional: the name that the dashboard shows, and that shares the pool fairly.
    default_headers={"x-quotapool-caller": "python-agent"},
)


def main() -> None:
    previous: str | None = None
    for question in ["Name three rivers.", "Which is the longest?"]:
        response = client.responses.create(
            model="muse-wonder-1.0",
            input=question,
            previous_response_id=previous or omit,
        )
        print(f"{question} {response.output_text}")
        previous = response.id


if __name__ == "__main__":
    main()
