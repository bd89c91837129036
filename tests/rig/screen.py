"""Reads what a Textual app shows."""

import time

from textual.strip import Strip


def text_of(app):
    """Paints each visible widget over those before it."""
    screen = app.screen
    lines = [Strip.blank(screen.size.width)] * screen.size.height
    for widget in screen.query("*"):
        if widget.visible and widget.region and (area := screen.find_widget(widget).visible_region):
            for y, strip in enumerate(widget.render_lines(area.translate(-widget.region.offset)), area.y):
                lines[y] = Strip.join([lines[y].crop(0, area.x), strip, lines[y].crop(area.right)])
    return "\n".join(line.text for line in lines)


def cursor_line(text):
    return next(line for line in text.splitlines() if line.startswith("›"))


async def shown(pilot, *phrases, without=(), timeout=30):
    """The screen's text, once it holds every phrase and none of those in `without`."""
    deadline = time.monotonic() + timeout
    while True:
        text = text_of(pilot.app)
        if all(phrase in text for phrase in phrases) and not any(phrase in text for phrase in without):
            return text
        assert time.monotonic() < deadline, text
        await pilot.pause(0.05)
