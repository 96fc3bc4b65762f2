// Runs after the JavaScript of docs/providers.md, and so has its client.
import assert from "node:assert/strict";

const messages = [{ role: "user", content: "Hello" }];
const stream = client.chat.completions.stream({ model: "muse-wonder-1.0", messages });
assert.equal((await stream.finalChatCompletion()).choices[0].finish_reason, "stop");
await assert.rejects(client.files.list(), { status: 403, code: "path_not_allowed" });
