"""A departure in one sentence."""

from fleetview_analysis.drift import keys
from fleetview_analysis.drift.consensus import Deviation

# Values that are lists of words, too long to compare by eye.
WORD_LISTS = ("kernel.cmdline", "module.other", "container.runtime")
SPLIT_FIX = "Decide which is right and declare it in the baseline, or put the two kinds in separate pools."
ROLLOUT_FIX = "Nothing while it goes on. A day after it stalls, the hosts in the minority are drift."


def summary(key: str, found: Deviation, share: str = "", agreeing: int = 0, compared: int = 0) -> str:
    """`share` says on how many GPUs. The counts are left out where they are not known."""
    label, actual, expected = keys.label_of(key), ", ".join(found.actual), found.expected
    if expected is None:
        return f"{label} differs between {'its GPUs' if compared == 1 else 'peers'}, with no majority"
    words = _word_by_word(key, actual, expected)
    if found.kind == "rollout":
        what = f"{label} change" if key in WORD_LISTS else f"{label} {expected}"
        return f"{what} is rolling out: {agreeing:,} of {compared:,} hosts ({100 * agreeing // compared}%)"
    if found.kind == "change":
        return f"{label}: now {words}" if words else f"{label} went from {expected} to {actual}{share}"
    if found.kind == "baseline":
        what = (
            f"{label}: {words}, unlike the baseline"
            if words
            else f"{label} is {actual}{share}; the baseline says {expected}"
        )
        return what + (f" (met by {agreeing:,} of {compared:,} peers)" if agreeing else "")
    peers = (
        f"{agreeing:,} of {compared:,} peers" if agreeing > 1 else "most GPUs of its model" if share else "most peers"
    )
    return f"{label}: {words}, unlike {peers}" if words else f"{label} is {actual}{share}; {peers} have {expected}"


def _word_by_word(key: str, actual: str, expected: str) -> str:
    if key not in WORD_LISTS or "*" in expected or " or " in expected:
        return ""
    has, wants = ([word for word in value.split() if word != "none"] for value in (actual, expected))
    sides = {"has": [word for word in has if word not in wants], "lacks": [word for word in wants if word not in has]}
    return " and ".join(f"{verb} {' '.join(words)}" for verb, words in sides.items() if words)


def fix(key: str, found: Deviation) -> str:
    return {"split": SPLIT_FIX, "rollout": ROLLOUT_FIX, "change": ""}.get(found.kind, keys.about(key).fix)
