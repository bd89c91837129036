"""HTTP's Retry-After header."""

import time
from email.utils import parsedate_to_datetime


def seconds_to_wait(header: str, longest: float) -> float:
    """It holds seconds or a date. Anything else asks for no wait."""
    try:
        seconds = float(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), longest)
