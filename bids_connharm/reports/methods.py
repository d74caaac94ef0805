"""The methods text that ``run.json`` stores, with its references, as Markdown and as a section."""

from bids_connharm.reports.inputs import RunRecord
from bids_connharm.reports.page import BulletList, Element, Preformatted, Prose, Section
from bids_connharm.reports.references import (
    bibtex_entries,
    cited_keys,
    format_reference,
    to_bibtex,
    with_author_year_citations,
)

_OPENING = (
    "Connectomes were processed with bids-connharm {version}, a BIDS App [@gorgolewski2016; "
    "@gorgolewski2017] built on Nipype [@gorgolewski2011] and PyBIDS [@yarkoni2019]."
)
_COPYRIGHT_WAIVER = (
    "This text was written by the software so that it can be copied unchanged. It is released under CC0."
)


def methods_text(run: RunRecord) -> str:
    """Markdown that cites as ``[@key]``, which ``pandoc --citeproc`` resolves with ``bibliography``."""
    return "\n\n".join(["# Methods", *_paragraphs(run), f"*{_COPYRIGHT_WAIVER}*"]) + "\n"


def bibliography(run: RunRecord) -> str:
    """BibTeX for the works that ``methods_text`` cites."""
    return to_bibtex(_cited_works(run))


def methods_section(run: RunRecord) -> Section:
    """The methods text with author-year citations, its references, and the source of both to copy."""
    if run.get("status", "finished") != "finished":
        return Section("methods", "Methods", [])
    elements: list[Element] = [
        Prose([*map(with_author_year_citations, _paragraphs(run)), _COPYRIGHT_WAIVER]),
        BulletList("References", sorted(map(format_reference, _cited_works(run))), collapsed=True),
        Preformatted("As Markdown", methods_text(run)),
        Preformatted("As BibTeX", bibliography(run)),
    ]
    return Section("methods", "Methods", elements)


def _paragraphs(run: RunRecord) -> list[str]:
    return [_OPENING.format(version=run["version"]), *run.get("methods", ())]


def _cited_works(run: RunRecord) -> list[str]:
    return [key for key in cited_keys(" ".join(_paragraphs(run))) if key in bibtex_entries()]
