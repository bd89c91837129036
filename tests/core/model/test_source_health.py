import pytest

from fleetview_core.model.source_health import SourceHealth, SourceState


@pytest.mark.parametrize(
    ("text", "state", "is_blind_spot"),
    [
        ("ok", SourceState.OK, False),
        ("ok: it shares a machine id", SourceState.OK, False),
        ("unsupported", SourceState.UNSUPPORTED, False),
        ("unreadable: /dev/kmsg: Operation not permitted", SourceState.UNREADABLE, True),
        ("2h ahead", SourceState.OTHER, True),
        ("a newer state: why", SourceState.OTHER, True),
    ],
)
def test_the_wire_text_is_decoded_and_encoded_without_loss(text, state, is_blind_spot):
    health = SourceHealth.from_wire(text)
    assert (health.state, health.is_blind_spot, health.to_wire()) == (state, is_blind_spot, text)
