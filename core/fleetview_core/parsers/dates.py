"""Dates as logs, nvidia-smi and spreadsheets write them."""

import re
import unicodedata
from datetime import UTC, datetime, timedelta, timezone, tzinfo

# Leading letters of the month's name, without accents, in the languages that hosts are most often set to.
_MONTH_NAMES = (
    "jan ene gen sty янв oca led tammi ian січ ιαν",
    "feb fev lut фев sub uno helmi лют φεβ",
    "mar mrz maer mrt мар bre maalis бер μαρ",
    "apr avr abr kwi апр nis dub huhti кві απρ",
    "may mai mag mei maj ма kve touko тра μαι",
    "jun juin giu cze июн haz cen kesa iun чер ιουν",
    "jul juil lug lip июл tem cec heina iul лип ιουλ",
    "aug aou ago sie авг agu agt srp elo сер αυγ",
    "sep set wrz сен eyl zar syys sze вер σεπ",
    "oct okt ott out paz окт eki rij loka жов οκτ",
    "nov lis ноя kas marras noi лис νοε",
    "dec dez dic gru дек ara pro joulu des гру δεκ",
)
# Longest first: the Finnish marras is not March.
_MONTHS = sorted(
    ((start, number) for number, starts in enumerate(_MONTH_NAMES, 1) for start in starts.split()),
    key=lambda month: -len(month[0]),
)
# Abbreviations that name one offset only. The rest (CST, IST, BST) need --zone.
_ZONE_HOURS = {"UTC": 0, "GMT": 0, "Z": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}
_ZONE_HOURS |= {"WET": 0, "WEST": 1, "MSK": 3, "HKT": 8, "SGT": 8, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}

CLOCK = r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
ZONE = r"(?: ?(?P<zone>Z\b|[+-]\d\d(?::?\d\d)?(?!\d)|(?:" + "|".join(_ZONE_HOURS) + r")\b))?"
MONTH = r"(?P<month>[^\W\d_]{3,10}\.?|\d{1,2} ?[月월])"

_TIME = rf"{CLOCK}(?: ?(?P<half>[AaPp])\.?[Mm]\.?)?{ZONE}"
_YEAR_FIRST = re.compile(rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)(?:T|[ ,_]+){_TIME}")
_COMPACT = re.compile(
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)[T_ -]?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)"
    rf"(?:\.(?P<fraction>\d+))?{ZONE}"
)
_WEEKDAY = r"(?:[^\W\d_]{1,9}[.,]? +)??"
_NAMED_MONTH = [
    re.compile(rf"{_WEEKDAY}{MONTH} +(?P<day>\d\d?) +{_TIME}(?: [A-Z]{{2,5}})? +(?P<year>\d{{4}})"),
    re.compile(rf"{_WEEKDAY}{MONTH} +(?P<day>\d\d?),? +(?P<year>\d{{4}}),? +{_TIME}(?: [A-Z]{{2,5}})?"),
    re.compile(rf"{_WEEKDAY}(?P<day>\d\d?)[ .-]+{MONTH}[ -](?P<year>\d{{4}}|\d\d),? +{_TIME}(?: [A-Z]{{2,5}})?"),
]
_MORNING, _AFTERNOON = r"\b[Aa]\.? ?[Mm]\b|上午|午前|오전|ÖÖ", r"\b[Pp]\.? ?[Mm]\b|下午|午後|오후|ÖS"
YEAR_LAST = re.compile(rf"(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?P<year>\d{{4}}|\d\d)[ ,T]+{_TIME}")


def month_number(name: str) -> int | None:
    if digits := re.match(r"\d+", name):
        return int(digits[0])
    plain = "".join(c for c in unicodedata.normalize("NFD", name.lower()) if not unicodedata.combining(c))
    return next((number for start, number in _MONTHS if plain.startswith(start)), None)


def parse(text: str, day_first: bool = False) -> datetime | None:
    """A full date and time, naive unless the text names its zone."""
    text = text.strip()
    try:
        if found := _YEAR_FIRST.fullmatch(text) or _COMPACT.fullmatch(text):
            return assemble(found, int(found["year"]), int(found["month"]), int(found["day"]))
        if re.fullmatch(r"\d{9,19}([.,]\d+)?", text):
            return _from_epoch(text)
        if re.fullmatch(r"[3-6]\d{4}[.,]\d+", text):
            # A spreadsheet's day number, which keeps milliseconds at best.
            milliseconds = round(float(text.replace(",", ".")) * 86_400_000)
            return datetime(1899, 12, 30) + timedelta(milliseconds=milliseconds)  # noqa: DTZ001
        if found := YEAR_LAST.fullmatch(text):
            day, month = (found["a"], found["b"]) if day_first else (found["b"], found["a"])
            return assemble(found, int(found["year"]), int(month), int(day))
        for pattern in _NAMED_MONTH:
            if (found := pattern.fullmatch(text)) and (number := month_number(found["month"])):
                return assemble(found, int(found["year"]), number, int(found["day"]))
    except (ValueError, OverflowError, OSError):
        pass
    return None


def parse_in_any_language(text: str) -> datetime | None:
    """What `date` prints: a clock, a year, a day and a month, in any order, among other words."""
    if len(text) > 100:
        return None
    if moment := parse(text):
        return moment
    text = re.sub(r"(\d+)[時时시] ?(\d+)[分분] ?(\d+)[秒초]", r"\1:\2:\3", text)
    text = re.sub(r"(?<![\d.])(\d\d)\.(\d\d)\.(\d\d)(?![\d.])", r"\1:\2:\3", text)
    clock = re.search(CLOCK, text)
    if not clock:
        return None
    rest = f"{text[: clock.start()]} {text[clock.end() :]}"
    zone = re.search(rf"(?<!\S)([+-]\d\d(?::?\d\d)?|{'|'.join(_ZONE_HOURS)})(?!\S)", rest)
    # CST is China's time, in Chinese.
    offset = zone[1] if zone else "+08" if "CST" in rest and "年" in rest else ""
    half = "PM" if re.search(_AFTERNOON, rest) else "AM" if re.search(_MORNING, rest) else ""
    words = re.findall(r"\d+|[^\W\d_]+", rest.replace(zone[1], " ") if zone else rest)
    numbers = [word for word in words if word.isdecimal()]
    years, small = [one for one in numbers if len(one) == 4], [one for one in numbers if len(one) < 3]
    if len(years) != 1:
        return None
    if len(small) == 2:
        month, day = small if numbers[0] == years[0] else small[::-1]
    elif len(small) == 1:
        # A weekday can look like a month (mar is Tuesday too), and comes before it.
        named = [month_number(word) for word in words[: words.index(small[0]) + 3] if not word.isdecimal()]
        month, day = str(next(filter(None, reversed(named)), 0)), small[0]
    else:
        return None
    return parse(f"{years[0]}-{month}-{day} {clock[0]} {half}".strip() + f" {offset}")


def assemble(clock: re.Match[str], year: int, month: int, day: int) -> datetime:
    """Raises ValueError for a date that does not exist, or on which no GPU ran."""
    parts = clock.groupdict()
    year += 2000 if year < 100 else 0
    if not 1970 <= year < 2200:
        raise ValueError(year)
    hour = int(parts["hour"])
    if parts.get("half"):
        hour = hour % 12 + (12 if parts["half"] in "Pp" else 0)
    micros = int((parts["fraction"] or "").ljust(6, "0")[:6])
    return datetime(
        year, month, day, hour, int(parts["minute"]), int(parts["second"] or 0), micros, _zone(parts.get("zone"))
    )


def _zone(text: str | None) -> tzinfo | None:
    if not text:
        return None
    if text in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[text]))
    digits = text[1:].replace(":", "")
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
    return timezone(-offset if text[0] == "-" else offset)


def _from_epoch(text: str) -> datetime | None:
    """Seconds, milliseconds, microseconds or nanoseconds, told apart by size."""
    whole, _, fraction = text.replace(",", ".").partition(".")
    seconds_digits = next((len(whole) - extra for extra in (0, 3, 6, 9) if len(whole) - extra in (9, 10)), None)
    if seconds_digits is None or int(whole[:seconds_digits]) > 7e9:
        return None
    micros = int((whole[seconds_digits:] + fraction).ljust(6, "0")[:6])
    return datetime.fromtimestamp(int(whole[:seconds_digits]), UTC).replace(microsecond=micros)


def parse_line(line: str) -> datetime | None:
    """What `date` printed before a run of nvidia-smi, as a script run by cron does."""
    text = line.strip(" \t#=-*[]")
    if re.fullmatch(r"1\d{9}(\.\d+)?", text):
        return parse(text)
    # A row has a comma between each two values, and a date two at most.
    is_candidate = ":" in text or "秒" in text
    return parse_in_any_language(text) if is_candidate and not re.search(r"[%;\t]|MiB|,.*,.*,", text) else None
