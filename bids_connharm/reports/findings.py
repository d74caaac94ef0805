"""What the test of a term found, in words: for the verdict and its section."""

from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from bids_connharm.core.options import ALPHA
from bids_connharm.reports.formatting import MODALITY_NAMES, format_count, format_p, with_and
from bids_connharm.reports.inputs import ResultTables, boolean_column
from bids_connharm.reports.page import Statement, StatementLevel

SECTION_ID = "tests"
# The answer is TFNBS's. Taking whichever correction finds something would not hold the error rate.
CORRECTIONS = {"p_tfnbs": "TFNBS", "p_fwe": "the largest statistic", "p_nbs": "NBS", "p_fdr": "FDR"}
MAIN_CORRECTION = "p_tfnbs"


class TermTest:
    """One row of ``test_models``, with its rows of the other tables."""

    def __init__(self, tables: ResultTables, model: pd.Series) -> None:
        self.tables, self.model = tables, model
        self.modality, self.term = model["modality"], model["term"]
        self.is_within_people = str(model.get("within_people")).lower() == "true"
        self.title = f"{self.term} and {self.modality.upper()}"

    def rows(self, name: str) -> pd.DataFrame:
        return self.tables.rows(f"test_{name}", modality=self.modality, term=self.term)

    def significant(self, name: str, correction: str = "p_fwe") -> pd.DataFrame:
        table = self.rows(name)
        return table[table[correction] <= ALPHA] if len(table) else table

    @cached_property
    def edges(self) -> pd.DataFrame:
        return self.rows("edges")

    @property
    def n_tested(self) -> int:
        return int(self.edges["p"].count()) if len(self.edges) else 0

    @property
    def allowances(self) -> str:
        """A clause on what the model allowed for, if anything. A single site is only the intercept."""
        terms = self.model["adjusted_for"].split(", ")[0 if self.model["n_sites"] > 1 else 1 :]
        return f", allowing for {with_and(terms)}" if terms else ""

    @property
    def typical_margin(self) -> float:
        """Half the width of the median edge's interval, in standard deviations."""
        return (self.edges["standardized_high"] - self.edges["standardized_low"]).median() / 2

    @cached_property
    def counts(self) -> dict[str, int]:
        return {name: int((self.edges[name] <= ALPHA).sum()) for name in CORRECTIONS}

    @property
    def correction(self) -> str | None:
        """The first correction that finds an edge."""
        return next((name for name, count in self.counts.items() if count), None)

    @cached_property
    def found(self) -> pd.DataFrame:
        """The edges that it finds, strongest first."""
        found = self.edges[self.edges[self.correction or MAIN_CORRECTION] <= ALPHA]
        return found.sort_values("statistic", key=abs, ascending=False, kind="stable")

    @cached_property
    def main_finding(self) -> tuple[str, pd.DataFrame]:
        """The largest component, or else the strongest edge, or else the mean edge; with its rows by site."""
        components, name, kind, finding = (
            self.significant("components"),
            "the mean of all edges",
            "mean",
            None,
        )
        if len(components):
            size = format_count(int(components["n_edges"].iloc[0]), "edge")
            name, kind, finding = f"the largest component ({size})", "component", "1"
        elif len(self.found):
            ends = self.found.iloc[0][["region_1", "region_2"]]
            name, kind, finding = f"the strongest edge ({' to '.join(ends)})", "edge", " | ".join(ends)
        sites = self.rows("sites")
        if len(sites):
            sites = sites[(sites["kind"] == kind) & ((sites["finding"] == finding) | (finding is None))]
        return name, sites

    @property
    def directions(self) -> tuple[str, str] | None:
        """What a negative and a positive effect mean, for a term with one contrast."""
        if self.model["n_contrasts"] > 1:
            return None
        contrast, reference = self.edges["contrast"].iloc[0], self.model["reference"]
        if self.model["kind"] == "score":
            return f"falls with {self.term}", f"rises with {self.term}"
        if self.model["kind"] == "interaction":
            return f"has a negative {contrast}", f"has a positive {contrast}"
        case = contrast.removesuffix(f" - {reference}")
        groups = f"in {case} than in {reference}"
        if len(case) < 3 or any(map(str.isdigit, case)):  # A code means little on its own.
            groups = f"for {self.term} {case} than for {reference}"
        return f"is lower {groups}", f"is higher {groups}"

    @cached_property
    def statement(self) -> Statement:
        topic, name = f"{self.modality.upper()} edges", MODALITY_NAMES[self.modality]
        if not self.n_tested:
            reason = self.model["notes"] if self.edges.empty else "No edge varies in enough scans."
            return Statement(topic, "caution", f"{self.term} could not be tested.", reason, SECTION_ID)
        if not self.correction:
            headline = f"No connection was found to depend on {self.term}."
            return Statement(topic, "neutral", headline, " ".join(self._null_detail()), SECTION_ID)
        headline, doubts = f"{name} {self._answer()}.", list(self._doubts())
        if self.correction != MAIN_CORRECTION:
            evidence = f"Weak evidence, by {CORRECTIONS[self.correction]} but not by TFNBS"
            headline = f"{evidence}: {name.lower()} {self._answer()}."
        level: StatementLevel = "caution" if doubts or self.correction != MAIN_CORRECTION else "neutral"
        return Statement(topic, level, headline, " ".join([*self._detail(), *doubts]), SECTION_ID)

    def _answer(self) -> str:
        total = format_count(self.n_tested, "connection")
        if not self.directions:
            return f"depends on {self.term} for {len(self.found):,} of {total}"
        counts = [int((self.found["effect"] < 0).sum()), int((self.found["effect"] > 0).sum())]
        usual = counts.index(max(counts))
        others = f", and the reverse for {min(counts):,}" if min(counts) else ""
        return f"{self.directions[usual]} for {counts[usual]:,} of {total}{others}"

    def _detail(self) -> Iterator[str]:
        counts = [f"{CORRECTIONS[name]} {count:,}" for name, count in self.counts.items()]
        yield f"Edges found at {ALPHA:.0%}: {with_and(counts)}."
        size, strongest = self.found["standardized"].abs().median(), self.found.iloc[0]
        yield (
            f"Those of {CORRECTIONS[self.correction or MAIN_CORRECTION]} have a median size of {size:.2f} "
            "standard deviations, which their selection overstates."
        )
        direction = f", and {self.directions[int(strongest['effect'] > 0)]}" if self.directions else ""
        yield f"The strongest joins {strongest['region_1']} and {strongest['region_2']}{direction}."

    def _doubts(self) -> Iterator[str]:
        name, sites = self.main_finding
        informing = sites[boolean_column(sites, "informs")]
        if len(informing) == 1 and len(sites) > 1:
            yield f"Only site {informing['site'].iloc[0]} informs {name}."
        if len(informing) > 1:
            carrying = informing["site"][informing["p_without_site"] > ALPHA]
            if len(carrying):
                yield f"Without site {' or '.join(carrying)}, {name} is no longer significant."
            if informing["p_heterogeneity"].iloc[0] <= ALPHA:
                yield f"The sites disagree on the size of {name} ({heterogeneity(informing)})."

    def _null_detail(self) -> Iterator[str]:
        yield f"Of {format_count(self.n_tested, 'edge')}, none passes any correction at {ALPHA:.0%}."
        yield (
            f"That does not show that there is no effect: a typical edge's 95% interval reaches "
            f"{self.typical_margin:.2f} standard deviations to either side."
        )
        if 1 / (self.model["n_permutations"] + 1) > ALPHA:
            yield "There were too few permutations for any family-wise finding."
        for name, noun in (("networks", "block of networks"), ("graph", "graph metric")):
            if len(self.significant(name)):
                yield f"At least one {noun} passes its own correction."


def term_tests(tables: ResultTables) -> list[TermTest]:
    return [TermTest(tables, model) for _, model in tables.rows("test_models").iterrows()]


def heterogeneity(sites: pd.DataFrame) -> str:
    row = sites.iloc[0]
    return f"I\N{SUPERSCRIPT TWO} = {row['i_squared']:.0%}, {format_p(row['p_heterogeneity'])}"
