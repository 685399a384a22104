"""Builds HTML in which every string stays text, unless `tag` itself made it."""

import html
from collections.abc import Iterable

from episodic_trainer.support.text import printable


class Html(str):
    """Markup, as opposed to text."""


Content = str | Iterable['Content'] | None


def tag(selector: str, *content: Content, **attributes: str | None) -> Html:
    """Returns an element.

    Args:
        selector: Its name and classes: 'div.card.wide'.
        *content: Text and elements, in any nesting of lists. `None` is left out.
        **attributes: With `_` for `-`. `None` is left out.
    """
    name, *classes = selector.split('.')
    attributes = {'class': ' '.join(classes) or None} | attributes
    written = ''.join(
        f' {k.replace("_", "-")}="{_escape(v)}"' for k, v in attributes.items() if v is not None
    )
    return Html(f'<{name}{written}>{join(content)}</{name}>')


def join(content: Content) -> Html:
    """Returns text and elements as one piece of markup."""
    if isinstance(content, Html):
        return content
    return Html(_escape(content) if isinstance(content, str) else ''.join(map(join, content or ())))


def _escape(text: str) -> str:
    """Also spells out control characters, which could reorder the text around them or fail to encode."""
    return html.escape(text if text.isprintable() else '\n'.join(map(printable, text.split('\n'))))
