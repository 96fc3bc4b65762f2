"""Calls made with the openai and anthropic packages, whose base URL comes from OPENAI_BASE_URL."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

MODEL = "muse-wonder-1.0"
client = openai.OpenAI(api_key="mock", default_headers={"x-test-duration-ms": "100"})


def each_kind():
    plain = client.responses.create(model=MODEL, input="Hello " * 500)
    assert plain.output_text == "mock "

    with client.responses.stream(model=MODEL, input="Hello") as stream:
        assert "response.output_text.delta" in [event.type for event in stream]
        assert stream.get_final_response().usage.output_tokens == 64

    messages = [{"role": "user", "content": "Hello"}]
    chat = client.chat.completions.create(model=MODEL, messages=messages)
    assert chat.choices[0].message.content == "mock "
    chunks = client.chat.completions.create(model=MODEL, messages=messages, stream=True)
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "stop"

    chained = client.responses.create(
        model=MODEL, input="And?", previous_response_id=plain.id
    )
    assert chained.usage.input_tokens > plain.usage.total_tokens

    job = client.responses.create(model=MODEL, input="Later", background=True)
    while job.status != "completed":
        time.sleep(0.05)
        job = client.responses.retrieve(job.id)

    began = time.monotonic()
    throttled = client.responses.with_raw_response.create(
        model=MODEL, input="Again", extra_headers={"X-Test-Scenario": "throttle-once"}
    )
    assert time.monotonic() - began >= 2
    assert throttled.retries_taken == 0
    assert throttled.headers["x-quotapool-attempts"] == "2"

    assert MODEL in [model.id for model in client.models.list()]
    try:
        client.responses.create(model="unheard-of", input="Hello")
    except openai.NotFoundError as error:
        assert "To add one" in error.message
    else:
        raise AssertionError("a model with no pool was served")


def saturate():
    impatient = client.with_options(max_retries=0)

    def work(worker):
        for turn in range(3):
            prompt = f"{worker} {turn} " + "word " * 4800
            impatient.responses.create(model=MODEL, input=prompt, max_output_tokens=512)

    with ThreadPoolExecutor(50) as workers:
        list(workers.map(work, range(50)))


def messages():
    base = os.environ["OPENAI_BASE_URL"]
    # The package adds /v1 itself, and people copy the base URL either way.
    for base_url in [base, base.removesuffix("/v1")]:
        claude = anthropic.Anthropic(
            api_key="mock",
            base_url=base_url,
            default_headers={"x-test-duration-ms": "100"},
        )
        turn = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}
        assert claude.messages.count_tokens(**turn).input_tokens > 0
        assert claude.messages.create(max_tokens=99, **turn).content[0].text == "mock "
        with claude.messages.stream(max_tokens=99, **turn) as stream:
            assert stream.get_final_message().usage.output_tokens == 64


def impatient():
    """The pool takes one call a window, which is longer than the timeout."""
    client.responses.create(model=MODEL, input="First")
    hasty = client.with_options(timeout=2)
    try:
        hasty.with_options(max_retries=0).responses.create(model=MODEL, input="Second")
    except openai.RateLimitError as error:
        assert error.code == "pool_full"
    else:
        raise AssertionError("the pool had room")
    assert hasty.responses.with_raw_response.create(model=MODEL).retries_taken > 0


def exhaust_daily_limit():
    """The pool takes one call a day. An SDK that obeyed Retry-After would never return."""
    client.responses.create(model=MODEL, input="First")
    claude = anthropic.Anthropic(base_url=os.environ["OPENAI_BASE_URL"], api_key="mock")
    messages = [{"role": "user", "content": "Hello"}]
    for create in [client.chat.completions.create, claude.messages.create]:
        for stream in [False, True]:
            try:
                create(model=MODEL, messages=messages, max_tokens=9, stream=stream)
            except (openai.RateLimitError, anthropic.RateLimitError) as error:
                assert "in 24 h" in error.message
                assert error.request.headers["x-stainless-retry-count"] == "0"
            else:
                raise AssertionError("the pool had room")


def kept_alive():
    """The same pool, behind a gateway with an idle timeout."""
    # Parsing a first reply can outlast the window, so the call that fills the pool is left unparsed.
    fill_pool = client.responses.with_raw_response.create
    fill_pool(model=MODEL, input="First")
    with client.responses.stream(model=MODEL, input="Second") as stream:
        assert stream.get_final_response().status == "completed"
    unwelcome = {"x-test-output-tokens": "many"}
    fill_pool(model=MODEL, input="Third")
    events = client.responses.create(model=MODEL, stream=True, extra_headers=unwelcome)
    try:
        list(events)
    except openai.APIError as error:
        assert "use a whole number" in error.message
    else:
        raise AssertionError("the provider's error was lost")


globals()[sys.argv[1]]()
