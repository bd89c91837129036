"""Prints what the Python client of the interpreter's fleetview gets from the sample's collector."""

import json

import fleetview

fleet = fleetview.connect()
try:
    refusal = fleet.host("absent")
except fleetview.FleetviewError as error:
    refusal = str(error)
answers = {
    "gpus": fleet.status()["gpus"]["total"],
    "hosts": fleet.hosts(limit=1).total,
    "causes": fleet.host("gpu007")["causes"],
    "xids": [event["code"] for event in fleet.events(hosts=["gpu005", "gpu006"])],
    "rows": fleet.query("SELECT count(*) AS n FROM samples WHERE host = 'recorded'"),
    "acknowledged": [one["acknowledged"]["by"] for one in fleet.ack("gpu100", by="ada")["incidents"]],
    "refusal names the host": "absent" in refusal,
}
print(json.dumps(answers))
