"""What an operator can do to the selected item. Each action asks for confirmation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from textual.binding import Binding, BindingType
from textual.message import Message

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.util import hostlists, times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import counted, printable
from fleetview_tui.render import common
from fleetview_tui.screens.base import BaseScreen
from fleetview_tui.widgets.dialogs import Answers, Question

_MAINTENANCE = "Maintenance: do not count this time in availability"


@dataclass
class Perform(Message):
    """Calls the collector in the background, and shows the sentence that `send` returns."""

    send: Callable[[Client], str]


class Subject(NamedTuple):
    title: str
    hosts: list[str]
    # Incident ids, or host names that stand for all of their incidents. Empty if no incident is open.
    targets: list[str]
    fix: str = ""
    cause: str | None = None

    @classmethod
    def of(cls, incident: schemas.Incident) -> "Subject":
        title = f"{incident['cause']} on {hostlists.abridged(incident['hosts'], 60)}"
        return cls(title, incident["hosts"], [] if incident["closed"] else [incident["id"]], incident["fix"])


class ActionScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("c", "copy", "Copy", tooltip="the fix to the clipboard"),
        Binding("a", "acknowledge", "Ack", tooltip="(acknowledge) to tell others that you are handling it"),
        Binding("m", "silence", "Silence", tooltip="its hosts for a while, or put them in maintenance"),
        Binding("x", "resolve", "Resolve", tooltip="it after you have fixed it"),
    ]

    def subject(self) -> Subject | None:
        raise NotImplementedError

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action not in ("copy", "acknowledge", "silence", "resolve"):
            return True
        subject = self.subject() if self.body.visible else None
        if subject is None or action == "copy":
            return bool(subject and subject.fix)
        return self.may_act and (action == "silence" or bool(subject.targets))

    def action_copy(self) -> None:
        if subject := self.subject():
            self.app.copy_to_clipboard(printable(subject.fix))
            self.notify("Sent the fix to your terminal's clipboard.", timeout=2)

    def action_acknowledge(self) -> None:
        def send(client: Client, subject: Subject, answers: Answers) -> str:
            done = client.ack(*subject.targets, cause=subject.cause, comment=str(answers["Comment"]))
            return f"Acknowledged {counted(len(done['actions']), 'incident')}."

        self._ask("Acknowledge", "It stays open, and others see that you are handling it.", {"Comment": ""}, send)

    def action_silence(self) -> None:
        def send(client: Client, subject: Subject, answers: Answers) -> str:
            length, maintenance = str(answers["Duration"]), bool(answers[_MAINTENANCE])
            client.silence(subject.hosts, length, maintenance=maintenance, comment=str(answers["Comment"]))
            return f"Silenced {counted(len(subject.hosts), 'host')} for {length}."

        explanation = "No alerts are sent for these hosts until the silence ends."
        self._ask("Silence", explanation, {"Comment": "", "Duration": "2h", _MAINTENANCE: False}, send)

    def action_resolve(self) -> None:
        def send(client: Client, subject: Subject, answers: Answers) -> str:
            found = client.resolve(*subject.targets, cause=subject.cause, comment=str(answers["Comment"]))["incidents"]
            if still_open := [one for one in found if not one["closed"]]:
                raise FleetviewError(common.still_open(still_open[0]))
            return f"Resolved {counted(len(found), 'incident')}."

        explanation = "Its GPUs count as usable again, unless the readings still show the fault."
        self._ask("Resolve", explanation, {"Comment": ""}, send)

    def _ask(
        self, verb: str, explanation: str, fields: Answers, send: Callable[[Client, Subject, Answers], str]
    ) -> None:
        # Taken now: the list may change while the question is open.
        if (subject := self.subject()) is None:
            return

        def answered(answers: Answers | None) -> None:
            if answers is not None:
                self.app.post_message(Perform(lambda client: send(client, subject, answers)))

        what = hostlists.abridged(subject.hosts, 120) if verb == "Silence" else subject.title
        self.app.push_screen(Question(f"{verb} {what}?", explanation, fields, _check), answered)


def _check(answers: Answers) -> None:
    times.parse_length(str(answers.get("Duration", "1h")))
