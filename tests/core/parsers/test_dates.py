import pytest

from fleetview_core.parsers import dates
from fleetview_core.util import times


@pytest.mark.parametrize(
    "text",
    [
        "Di 18. Mai 14:30:00 CEST 2021",
        "mar. 18 mai 2021 14:30:00 CEST",
        "mar 18 mag 2021, 14:30:00, CEST",
        "ter 18 mai 2021 09:30:00 -03",
        "Вт 18 мая 2021 15:30:00 MSK",
        "Út 18. května 2021, 14:30:00 CEST",
        "ti 18.5.2021 15.30.00 +0300",
        "2021. máj. 18., kedd, 14:30:00 CEST",
        "2021年  5月 18日 火曜日 21:30:00 JST",
        "2021. 05. 18. (화) 21:30:00 KST",
        "西元2021年05月18日 (週二) 20時30分00秒 CST",
        "Tue 18 May 2021 08:30:00 AM EDT",
        "Sal 18 May 2021 03:30:00 ÖS +03",
    ],
)
def test_what_date_prints(text):
    assert times.to_iso(times.from_datetime(dates.parse_in_any_language(text)))[:19] == "2021-05-18T12:30:00"
