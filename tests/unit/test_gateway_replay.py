"""A request that the agent turned away is sent again whole. The agent is scripted, to answer at the worst moment."""

import asyncio
import json

from controlplane.gateway.protocol import Protocol
from ramet.remote_agent import UNASKED_BYTES
from ramet.traffic_wire import ABSENT_HEADER

PARTS = [bytes([number]) * (UNASKED_BYTES + 1) for number in range(3)]


class SlowToRefuse:
    """As RemoteAgent does, it reads on once the answer has begun."""

    def __init__(self):
        self.refused, self.received = False, []

    async def relay(self, scope, receive, send):
        if self.refused:
            while not self.received or self.received[-1]["more_body"]:
                self.received.append(await receive())
            return
        await receive()
        await send({"type": "http.response.start", "status": 502, "headers": [(ABSENT_HEADER.encode(), b"true")]})
        reading = asyncio.ensure_future(receive())
        await asyncio.sleep(0)
        body = json.dumps({"code": 502, "message": "it is paused", "error_code": "sandbox_paused"})
        await send({"type": "http.response.body", "body": body.encode()})
        reading.cancel()
        self.refused = True

    is_cluster = False

    async def host_of(self, *_):
        return self

    async def recall(self, *_):
        pass


async def test_no_part_of_a_body_is_lost_between_a_refusals_head_and_its_end():
    agent, left = SlowToRefuse(), list(PARTS)

    async def receive():
        return {"type": "http.request", "body": left.pop(0), "more_body": bool(left)}

    await Protocol(agent, agent).serve("paused", {"headers": [], "path": "/files"}, receive, None)
    assert [message["body"][0] for message in agent.received] == [part[0] for part in PARTS]
