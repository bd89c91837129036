from tests.rig.samples import CSV, read  # noqa: F401
