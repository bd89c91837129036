"""Compares an answer with the release's. A later version may add keys and reword sentences, and nothing else."""

import pytest

SENTENCES = {"summary", "evidence", "fix", "verify", "headline", "title", "text"}
# The release gave a rate from any amount of GPU time. A fleet as small as the sample's now gets none.
IGNORED = SENTENCES | {"per_1000_gpu_days"}


def differences(released, current, path="", ignored=IGNORED):
    if isinstance(released, dict) and isinstance(current, dict):
        found = [f"{path}/{key} is missing" for key in released if key not in current]
        for key in released.keys() & current.keys() - ignored:
            found += differences(released[key], current[key], f"{path}/{key}", ignored)
        return found
    if isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        pairs = enumerate(zip(released, current, strict=True))
        return [one for index, pair in pairs for one in differences(*pair, f"{path}/{index}", ignored)]
    is_same = current == (pytest.approx(released) if isinstance(released, float) else released)
    return [] if is_same else [f"{path} was {released!r:.200} and is {current!r:.200}"]


def assert_same(released, current, ignored=IGNORED):
    found = differences(released, current, ignored=ignored)
    assert not found, "\n".join(sorted(found))


def keys(answer, path=""):
    """Every path of keys in a JSON document."""
    if isinstance(answer, list):
        return set().union(*(keys(item, path) for item in answer))
    if isinstance(answer, dict):
        return set().union(*({f"{path}/{key}"} | keys(value, f"{path}/{key}") for key, value in answer.items()))
    return set()
