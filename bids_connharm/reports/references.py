"""The works in ``references.bib``, and the citations of them in methods text."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from pybtex.backends.plaintext import Backend
from pybtex.database import Entry, parse_string
from pybtex.richtext import Text

# Methods text is pandoc's Markdown, which cites as [@key] or [@key; @key].
_CITATION = re.compile(r"\[@\w+(?:[;,] *@\w+)*\]")
_CITATION_KEY = re.compile(r"@(\w+)")
_VENUE_FIELDS = ("journal", "booktitle", "publisher", "volume", "pages")


@cache
def bibtex_entries() -> dict[str, Entry]:
    """Every work that the package can cite, by key."""
    source = files(__package__).joinpath("references.bib").read_text(encoding="utf-8")
    return dict(parse_string(source, "bibtex").entries)


def cited_keys(text: str) -> list[str]:
    """The keys that a text cites, once each, in order."""
    keys = [key for citation in _CITATION.findall(text) for key in _CITATION_KEY.findall(citation)]
    return list(dict.fromkeys(keys))


def to_bibtex(keys: Iterable[str]) -> str:
    """The BibTeX source of these works. pybtex's own writer would escape the underscores in DOIs."""
    sources = []
    for key in keys:
        entry = bibtex_entries()[key]
        fields = {"author": " and ".join(map(str, entry.persons["author"])), **entry.fields}
        lines = ",\n".join(f"  {name} = {{{value}}}" for name, value in fields.items())
        sources.append(f"@{entry.type}{{{key},\n{lines}\n}}\n")
    return "\n".join(sources)


def with_author_year_citations(text: str) -> str:
    """Replace each ``[@key]`` by "(Author et al., year)". A citation of an unknown work stays as it is."""

    def author_year(citation: re.Match[str]) -> str:
        keys = cited_keys(citation[0])
        if any(key not in bibtex_entries() for key in keys):
            return citation[0]
        entries = [bibtex_entries()[key] for key in keys]
        return "(" + "; ".join(f"{_authors(entry)}, {entry.fields['year']}" for entry in entries) + ")"

    return _CITATION.sub(author_year, text)


def format_reference(key: str) -> str:
    """A work's line in a list of references."""
    entry = bibtex_entries()[key]
    fields = entry.fields
    title = _plain(fields["title"]).rstrip(".")
    venue = ", ".join(_plain(fields[name]) for name in _VENUE_FIELDS if name in fields)
    doi = f" doi:{fields['doi']}" if "doi" in fields else ""
    return f"{_authors(entry)} ({fields['year']}). {title}. {venue}.{doi}"


def _authors(entry: Entry) -> str:
    surnames = [_plain(" ".join(name.prelast_names + name.last_names)) for name in entry.persons["author"]]
    if len(surnames) > 2 or "others" in surnames:
        return f"{surnames[0]} et al."
    return " and ".join(surnames)


def _plain(latex: str) -> str:
    """A field without its LaTeX markup, such as protective braces and the ``--`` of a page range."""
    return Text.from_latex(latex).render(Backend())  # render_as would search every package for plugins.
