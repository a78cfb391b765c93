"""Builds the page as a tree, whose serializer escapes every text and attribute."""

from xml.etree.ElementTree import Element


def element(tag: str, *content: str | Element, **attributes: str) -> Element:
    """`tag` may have a class, as in "p.note"."""
    name, _, kind = tag.partition(".")
    node = Element(name, attributes | ({"class": kind} if kind else {}))
    node.text = "".join(part for part in content if isinstance(part, str))
    node.extend(part for part in content if not isinstance(part, str))
    return node
