"""Keeps what takes long to prepare in the folder that BENCH_CACHE names, or else only for this run."""

import functools
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path


@functools.cache
def _for_this_run():
    return tempfile.TemporaryDirectory()


def folder():
    path = Path(os.environ.get("BENCH_CACHE") or _for_this_run().name)
    path.mkdir(parents=True, exist_ok=True)
    return path


def results(function, calls):
    """The function's result for each tuple of arguments. Those that are missing are made on all cores."""
    paths = [folder() / ("-".join(map(str, (function.__name__.strip("_"), *call))) + ".pickle") for call in calls]
    if missing := [(path, function, call) for path, call in zip(paths, calls, strict=True) if not path.exists()]:
        with multiprocessing.get_context("spawn").Pool() as pool:
            pool.starmap(_keep, missing, chunksize=1)
    return [pickle.loads(path.read_bytes()) for path in paths]


def _keep(path, function, call):
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(pickle.dumps(function(*call)))
    partial.rename(path)
