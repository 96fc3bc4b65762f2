// A whole client on stock gRPC stubs: Reserve, call the provider, Commit.
//
// npm install --prefix examples
// MODEL_API_KEY=... node examples/microservice.ts ipv4:10.0.0.1:7411,10.0.0.2:7411

import { promisify } from "node:util";
import { credentials, loadPackageDefinition } from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import type { ProtoGrpcType } from "./generated/quota.ts";
import type { CommitRequest } from "./generated/quotapool/v1/CommitRequest.ts";
import serviceConfig from "./service_config.json" with { type: "json" };

const [model, cap, seconds] = ["muse-wonder-1.0", 1024, 300];
const url = `${process.env.OPENAI_BASE_URL ?? "https://api.meta.ai/v1"}/responses`;
const headers = { authorization: `Bearer ${process.env.MODEL_API_KEY}`, "content-type": "application/json" };
const proto = loadSync(`${import.meta.dirname}/../proto/quotapool/v1/quota.proto`);
const { Quota } = (loadPackageDefinition(proto) as unknown as ProtoGrpcType).quotapool.v1;
// The service config moves a call to the next coordinator. Pings find one that hangs.
const pings = { "grpc.keepalive_time_ms": 10_000, "grpc.keepalive_timeout_ms": 5_000 };
const options = { "grpc.service_config": JSON.stringify(serviceConfig), ...pings };
const pool = new Quota(process.argv[2], credentials.createInsecure(), options);
const [reserve, commit] = [promisify(pool.reserve.bind(pool)), promisify(pool.commit.bind(pool))];

async function respond(input: string): Promise<{ usage: object }> {
  const size = { inputTokens: Math.ceil(input.length / 3), maxOutputTokens: cap, lease: { seconds } };
  const reserved = await reserve({ model, caller: "node-service", requestId: crypto.randomUUID(), ...size });
  if (!reserved?.grant) throw new Error(reserved?.denial?.detail);
  const report: CommitRequest = { reservationId: reserved.grant.reservationId };
  try {
    const body = JSON.stringify({ model, input, max_output_tokens: cap });
    const reply = await fetch(url, { method: "POST", headers, body, signal: AbortSignal.timeout(seconds * 1000) });
    const errorBody = reply.status === 429 ? await reply.text() : "";
    report.provider = { status: reply.status, headers: Object.fromEntries(reply.headers), errorBody };
    if (!reply.ok) throw new Error(`the provider answered ${reply.status}`);
    const response = await reply.json();
    report.usage = { inputTokens: response.usage?.input_tokens, outputTokens: response.usage?.output_tokens };
    return response;
  } finally {
    // The reply is paid for, so it is kept even if this fails.
    await commit(report).catch((error) => console.error(`the call stays charged in full: ${error}`));
  }
}

console.log((await respond("Name three rivers.")).usage);
