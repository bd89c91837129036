import pytest

from fleetview import FleetviewError
from fleetview_collector.queries.sql.runner import Queries
from fleetview_collector.store.db.database import Database
from fleetview_core.model.facts import Gpu
from tests.rig.facts import START, gpus, pci, readings, uuid, xid


def test_the_views_join_and_values_come_out_as_json(served):
    served.send(gpus=gpus(1), readings=readings(0, 0, 20, power=1500), events=[xid(5, 0, 79)])
    served.client.analyze()
    sql = """SELECT s.host, g.host, model, sum(power_watts) AS w, max(s.ts) - min(s.ts) AS took,
        1.5 AS d, i.gpus, e.code
        FROM samples s JOIN gpus g USING (gpu) JOIN Events e USING (gpu), incidents i WHERE s.ts < now() GROUP BY ALL"""
    assert served.client.query(sql) == [
        {
            "host": "gpu001",
            "host_1": "gpu001",
            "model": gpus(1)[0].model,
            "w": 3,
            "took": 10,
            "d": 1.5,
            "gpus": [uuid(0)],
            "code": 79,
        }
    ]


def test_a_query_can_only_read_the_views(served, tmp_path):
    for sql, complaint in [
        ("DELETE FROM reading", "exactly one SELECT"),
        (f"SELECT 1; COPY (SELECT 1) TO '{tmp_path}/out'", "exactly one SELECT"),
        ("", "exactly one SELECT"),
        ("SELEC 1", "syntax error"),
        ("FROM reading", "does not exist. The views are: actions, "),
        (f"FROM read_text('{served.data}/tokens/operator')", "Permission Error"),
    ]:
        with pytest.raises(FleetviewError, match=complaint):
            served.client.query(sql)
    assert not (tmp_path / "out").exists()
    assert not list((served.data / "scratch").iterdir())


async def test_a_query_that_does_not_end_is_stopped(tmp_path):
    database = Database(tmp_path)
    with pytest.raises(FleetviewError, match="past its limit"):
        await Queries(database, deadline=1).run(
            "SELECT sum(hash(a.range * b.range)) FROM range(9999999) a, range(9999999) b"
        )
    database.close()


@pytest.mark.parametrize("order", [("readings", "gpus"), ("gpus", "readings")])
def test_a_card_first_known_by_its_address_is_listed_once(served, order):
    served.send(gpus=[Gpu(pci(0), pci=pci(0), at=START)])
    facts = {"readings": readings(0, 10, 20), "gpus": gpus(1)}
    for name in order:
        served.send(**{name: facts[name]})
    assert served.client.query("SELECT gpu FROM gpus") == [{"gpu": uuid(0)}]
