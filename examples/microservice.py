"""A whole client on stock gRPC stubs: Reserve, call the provider, Commit.

pip install grpcio-tools httpx2
python -m grpc_tools.protoc -Iproto --python_out=. --grpc_python_out=. quotapool/v1/quota.proto
PYTHONPATH=. MODEL_API_KEY=... python examples/microservice.py ipv4:10.0.0.1:7411,10.0.0.2:7411
"""

import os
import sys
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import grpc
import httpx2
from quotapool.v1.quota_pb2 import CommitRequest, ReserveRequest
from quotapool.v1.quota_pb2_grpc import QuotaStub

MODEL, CAP, TIMEOUT = "muse-wonder-1.0", 1024, timedelta(minutes=5)
URL = os.environ.get("OPENAI_BASE_URL", "https://api.meta.ai/v1") + "/responses"
KEY = {"authorization": f"Bearer {os.environ['MODEL_API_KEY']}"}
# The service config moves a call to the next coordinator. Pings find one that hangs.
OPTIONS = [
    ("grpc.service_config", Path(__file__).with_name("service_config.json").read_text()),
    ("grpc.default_authority", "quotapool"),  # A list of addresses is not a valid one.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def respond(pool: QuotaStub, prompt: str) -> httpx2.Response:
    ask = ReserveRequest(model=MODEL, caller="python-service", request_id=str(uuid4()), lease=TIMEOUT)
    ask.input_tokens, ask.max_output_tokens = len(prompt) // 3, CAP
    reserved = pool.Reserve(ask)
    if reserved.HasField("denial"):
        raise RuntimeError(reserved.denial.detail)
    commit = CommitRequest(reservation_id=reserved.grant.reservation_id)
    try:
        body = {"model": MODEL, "input": prompt, "max_output_tokens": CAP}
        reply = httpx2.post(URL, json=body, headers=KEY, timeout=TIMEOUT.total_seconds())
        commit.provider.status = reply.status_code
        commit.provider.headers.update(reply.headers)
        commit.provider.error_body = reply.text if reply.status_code == 429 else ""
        if reply.is_success and (usage := reply.json().get("usage")):
            commit.usage.input_tokens = usage["input_tokens"]
            commit.usage.output_tokens = usage["output_tokens"]
        return reply
    finally:
        try:
            pool.Commit(commit)
        except grpc.RpcError as error:  # The reply is paid for, so it is kept.
            print(f"the call stays charged in full: {error}", file=sys.stderr)


if __name__ == "__main__":
    with grpc.insecure_channel(sys.argv[1], OPTIONS) as channel:
        print(respond(QuotaStub(channel), "Name three rivers.").raise_for_status().json()["usage"])
