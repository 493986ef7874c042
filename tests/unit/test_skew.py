"""A control plane and an agent that are one release apart."""

import importlib
import json
import pkgutil

import pytest
from pydantic import BaseModel
from starlette.responses import Response

import ramet
from controlplane.db import hosts
from controlplane.states import State
from ramet import join_wire, wire
from ramet.blame import Blame, End
from ramet.network_policy import NetworkPolicy
from tests.standins import FACTS, Cluster, StandIn, until

# What people write, and in which a misspelt member must be refused. No agent sends or reads these.
FOR_PEOPLE = {"host_wire", "import_wire", "prefetch_wire", "rollout_wire", "team_wire"}
NEW = {"from_a_later_release": {"any": [1]}}


def test_no_message_between_the_services_refuses_a_member_that_it_does_not_know():
    names = {each.name for each in pkgutil.iter_modules(ramet.__path__) if each.name.endswith("wire")} - FOR_PEOPLE
    found = [kind for name in names for kind in vars(importlib.import_module(f"ramet.{name}")).values()]
    models = {kind for kind in found if isinstance(kind, type) and issubclass(kind, BaseModel)}
    assert {wire.Start, join_wire.JoinRequest, NetworkPolicy} <= models
    assert [kind for kind in models if kind.model_config.get("extra") == "forbid"] == []


def test_an_end_or_a_blame_of_a_later_release_counts_as_unknown():
    capture = {"epoch": 1, "snapshot_id": "a", "purpose": "pause", "end": "sandbox_later"}
    assert wire.Capture.model_validate_json(json.dumps(capture)).end == End.UNKNOWN
    assert wire.Failure(code=500, message="", error_code="later", blame="later").blame == Blame.UNKNOWN


class Later(StandIn):
    def app(self):
        inner = super().app()

        async def app(scope, receive, send):
            if not scope["path"].endswith("report"):
                return await inner(scope, receive, send)
            report = self.report().model_dump(mode="json") | NEW
            report["facts"] |= NEW | {"release": "9.0"}
            report["ended"] = {"lost": {"epoch": 1, "reason": "of a new cause", "end": "sandbox_later"} | NEW}
            return await Response(json.dumps(report))(scope, receive, send)

        return app


@pytest.mark.slow
async def test_each_side_serves_a_peer_that_says_more_than_it_knows(tmp_path, postgres, monkeypatch):
    def with_more(self, **options):
        return json.dumps(self.model_dump(mode="json") | NEW)

    monkeypatch.setattr(wire.Message, "model_dump_json", with_more)
    async with Cluster(tmp_path, postgres.new_database()) as cluster:
        cluster.new_host = Later
        plane = await cluster.replica()
        (host,) = await cluster.hosts("one")
        kept, lost = await cluster.sandbox(host), await cluster.sandbox(host, id="lost")
        del host.running["lost"]

        async def has_ended():
            return (await cluster.row(lost)).state == State.ENDED

        await until(has_ended)
        assert ((await cluster.row(lost)).end_reason, await cluster.row(kept)) == ("of a new cause", kept)
        facts = await until(lambda: plane.database.read(hosts.facts_of, ["one"]))
        assert facts == {"one": FACTS.model_copy(update={"release": "9.0"})}
        listed = await plane.http.get("/admin/v1/hosts", headers={"x-admin-token": cluster.admin_key})
        assert listed.json()[0]["release"] == "9.0"

        policy = NetworkPolicy(allow_internet_access=False)
        await plane.fleet.host("one").set_network(kept.id, wire.SetNetwork(epoch=1, network=policy))
        assert host.policies == [policy]
