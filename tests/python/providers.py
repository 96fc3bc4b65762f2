# ruff: noqa: F821
# Runs after the Python of docs/providers.md, and so has its clients.

for client, model in [
    (meta, "muse-wonder-1.0"),
    (gpt, "gpt-6.2-sol"),
    (azure, "chat-prod"),
]:
    chunks = client.chat.completions.create(
        model=model, messages=hello, stream=True, max_tokens=500
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "stop"
    assert client.responses.input_tokens.count(model=model, input="Hi").input_tokens

job = azure.responses.create(model="chat-prod", input="Later", background=True)
while job.status != "completed":
    job = azure.responses.retrieve(job.id)

with claude.messages.stream(
    model="claude-opus-5-6", max_tokens=1024, messages=hello
) as stream:
    assert stream.get_final_message().usage.output_tokens == 64
assert claude.messages.count_tokens(model="claude-opus-5-6", messages=hello)

listed = [model.id for model in gpt.models.list()]
assert sorted(listed) == ["chat-prod", "gpt-6.2-sol", "muse-wonder-1.0"], listed
assert "claude-opus-5-6" in [model.id for model in claude.models.list()]
