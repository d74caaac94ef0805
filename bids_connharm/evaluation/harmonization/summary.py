"""Small tables that summarize each site before and after harmonization, for the report's figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE

from bids_connharm.core.atlas import Atlas, grouped_order
from bids_connharm.core.cohort import Cohort
from bids_connharm.core.edges import Modality, blocks, edge_ends
from bids_connharm.core.statistics import variance_stabilized
from bids_connharm.evaluation.harmonization.centring import column_means, inner_products
from bids_connharm.evaluation.harmonization.split_half import interleave_sites
from bids_connharm.graph.tables import graph_metrics_of_edges
from bids_connharm.qc import edge_statistics

MAX_PANEL_SIZE = 100  # cells along each side of a matrix panel, and points along a spectrum
MAX_SITE_PANELS = 4  # sites that get a panel of their difference from the overall mean
MAX_SCANS_PER_SITE = 30  # for spectra and edge distributions
MIN_EMBEDDED_SCANS, MAX_EMBEDDED_SCANS = 5, 400  # in the t-SNE
BOX_QUANTILES = {"q05": 0.05, "q25": 0.25, "median": 0.5, "q75": 0.75, "q95": 0.95}  # by column name


def summarize_sites(
    before: Cohort, after: Cohort | None, modality: Modality, *, seed: int = 0
) -> dict[str, pd.DataFrame]:
    """Tables on the same scans before and, unless ``after`` is None, after harmonization.

    The harmonizer was fitted on these scans, so they show a smaller site effect than new scans would.
    """
    scans = before.scans.iloc[before.distinct(modality)]
    shuffled = scans.sample(frac=1, random_state=seed)
    sample, embedded = shuffled.groupby("site").head(MAX_SCANS_PER_SITE), _scans_to_embed(shuffled)
    grid = _PanelGrid(before.atlas)
    stages = {"before": before} if after is None else {"before": before, "after": after}
    parts: dict[str, list[pd.DataFrame]] = {}
    for stage, cohort in stages.items():
        edges = cohort.aligned_to(before.atlas).edges[modality]
        anova = _EdgewiseAnova(edges, scans, modality)
        if stage == "before":  # Both stages show the same sites.
            shown_sites = anova.most_different_sites()
        tables = {
            "site_summary": _site_summary(edges, scans, modality),
            "edge_distribution": _edge_distribution(edges, sample, modality),
            "matrix_panels": pd.concat(
                grid.cells(values).assign(panel=panel, site=site)
                for panel, site, values in anova.panels(shown_sites)
            ),
        }
        if modality == "sc":
            tables["spectra"] = _spectra(edges, sample)
        if len(embedded) >= MIN_EMBEDDED_SCANS:
            tables["embedding"] = _embedding(edges, embedded, modality, seed)
        for name, table in tables.items():
            labelled = table.assign(modality=modality, stage=stage)[["modality", "stage", *table.columns]]
            parts.setdefault(name, []).append(labelled)
    result = {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}
    return result | {"matrix_axis": grid.axis.assign(modality=modality)[["modality", *grid.axis.columns]]}


def _site_summary(edges: np.ndarray, scans: pd.DataFrame, modality: Modality) -> pd.DataFrame:
    """The distribution over each site's scans of their total weight, mean correlation and so on."""
    rows = []
    for site, at_site in scans.groupby("site"):
        measures = pd.DataFrame([edge_statistics(edges[row], modality) for row in at_site.index])
        counts = {"site": site, "n_scans": len(at_site), "n_people": at_site["participant_id"].nunique()}
        for name, values in measures.items():
            quantiles = dict(zip(BOX_QUANTILES, values.quantile(list(BOX_QUANTILES.values())), strict=True))
            rows.append(counts | {"measure": name, "mean": values.mean(), "sd": values.std()} | quantiles)
    return pd.DataFrame(rows)


def _edge_distribution(edges: np.ndarray, scans: pd.DataFrame, modality: Modality) -> pd.DataFrame:
    """The percentiles of each site's non-zero SC weights, or of all its correlations."""
    levels = np.arange(1, 100) / 100
    tables = []
    for site, at_site in scans.groupby("site"):
        values = edges[at_site.index]
        counted = values > 0 if modality == "sc" else ~np.isnan(values)
        values = np.sort(values[counted])
        quantiles = values[(levels * len(values)).astype(int)] if len(values) else np.nan
        tables.append(pd.DataFrame({"site": site, "quantile": levels, "value": quantiles}))
    return pd.concat(tables)


def _spectra(edges: np.ndarray, scans: pd.DataFrame) -> pd.DataFrame:
    """The mean and SD of each site's Laplacian eigenvalues, at evenly spaced ranks."""
    tables = []
    for site, at_site in scans.groupby("site"):
        spectra = graph_metrics_of_edges(edges[at_site.index], ("laplacian_spectrum",))["laplacian_spectrum"]
        ranks = np.unique(np.linspace(1, spectra.shape[1], MAX_PANEL_SIZE).round().astype(int))
        values = pd.DataFrame(spectra[:, ranks - 1])
        tables.append(pd.DataFrame({"site": site, "rank": ranks, "mean": values.mean(), "sd": values.std()}))
    return pd.concat(tables)


def _scans_to_embed(scans: pd.DataFrame) -> pd.DataFrame:
    """All the scans of as many people as the limit allows, drawn from every site."""
    people = pd.Index(interleave_sites(scans.drop_duplicates("participant_id"))["participant_id"])
    person = people.get_indexer(scans["participant_id"])
    within_limit = np.bincount(person).cumsum() <= MAX_EMBEDDED_SCANS
    return scans[within_limit[person]]


def _embedding(edges: np.ndarray, scans: pd.DataFrame, modality: Modality, seed: int) -> pd.DataFrame:
    """The scans' coordinates in a two-dimensional t-SNE."""
    features = variance_stabilized(edges[scans.index], modality)
    points = np.zeros((len(scans), 2))
    if (np.fmax.reduce(features) > np.fmin.reduce(features)).any():  # t-SNE fails if all scans are identical.
        # Principal component scores have the same distances as the edges, in far fewer dimensions.
        eigenvalues, eigenvectors = np.linalg.eigh(inner_products(features))
        components = eigenvectors * np.sqrt(eigenvalues.clip(0))
        perplexity = min(30, (len(scans) - 1) / 3)
        points = TSNE(perplexity=perplexity, max_iter=500, random_state=seed).fit_transform(components)
    repeated = scans["participant_id"].duplicated(keep=False)
    return scans[["participant_id", "site"]].assign(x=points[:, 0], y=points[:, 1], repeated=repeated)


class _EdgewiseAnova:
    """A one-way random-effects analysis of variance by site, for each variance-stabilized edge.

    Attributes
    ----------
    mean : numpy.ndarray of shape (n_edges,)
        The mean connectome, in the original units.
    site_share : numpy.ndarray of shape (n_edges,)
        The share of the variance that lies between sites, which is the intraclass correlation.
    differences : numpy.ndarray of shape (n_sites, n_edges)
        Each site's mean minus the overall mean, in within-site SDs.
    distances : numpy.ndarray of shape (n_sites,)
        Each site's mean squared difference, less what sampling error gives a site of its size.
    """

    def __init__(self, edges: np.ndarray, scans: pd.DataFrame, modality: Modality) -> None:
        rows_by_site = scans.groupby("site").groups
        self.sites, n_edges = list(rows_by_site), edges.shape[1]
        counts, sums = np.zeros((2, len(self.sites), n_edges))
        squares, raw_sums = np.zeros((2, n_edges))
        for site, rows in enumerate(rows_by_site.values()):
            for block in blocks(len(rows), n_edges, 2**18):
                values = edges[rows[block]]
                known = ~np.isnan(values)
                values[~known] = 0
                counts[site] += known.sum(0)
                raw_sums += values.sum(0, dtype=float)
                values = variance_stabilized(values, modality)
                sums[site] += values.sum(0)
                squares += np.einsum("ij,ij->j", values, values)
        with np.errstate(invalid="ignore", divide="ignore"):
            n_scans, n_sites = counts.sum(0), (counts > 0).sum(0)
            offsets = sums / counts - sums.sum(0) / n_scans
            within = (squares - np.nansum(sums**2 / counts, 0)) / (n_scans - n_sites)
            within[within <= 1e-12 * squares / n_scans] = np.nan  # The edge is constant, up to rounding.
            excess_squares = (np.nansum(counts * offsets**2, 0) - (n_sites - 1) * within).clip(0)
            between = excess_squares / (n_scans - (counts**2).sum(0) / n_scans)
            self.mean = raw_sums / n_scans
            self.site_share = between / (between + within)
            self.differences = offsets / np.sqrt(within)
            self.distances = column_means((self.differences**2 - 1 / counts).T)

    def most_different_sites(self) -> list[str]:
        return [self.sites[k] for k in np.argsort(-self.distances)[:MAX_SITE_PANELS]]

    def panels(self, sites: list[str]) -> Iterator[tuple[str, str, np.ndarray]]:
        """Each panel's name, its site (empty if it is of the whole study) and its value for each edge."""
        yield "mean", "", self.mean
        if len(self.sites) > 1:
            yield "site_effect", "", self.site_share
            for site in sites:
                yield "site_difference", site, self.differences[self.sites.index(site)]


class _PanelGrid:
    """The cells of a matrix panel.

    A large atlas is sorted by hemisphere and network, and then consecutive regions share a row and a column.
    """

    def __init__(self, atlas: Atlas) -> None:
        size, is_large = min(len(atlas), MAX_PANEL_SIZE), len(atlas) > MAX_PANEL_SIZE
        order = grouped_order(atlas.hemispheres, atlas.networks) if is_large else np.arange(size)
        position = order.argsort() * size // len(atlas)
        names = pd.Series(atlas.regions)[order].groupby(position[order])
        ends = {"first_region": names.first(), "last_region": names.last()}
        self.axis = pd.DataFrame({"position": range(size), **ends, "sorted": is_large})
        self.rows, self.columns = np.sort(position[np.array(edge_ends(len(atlas)))], axis=0)

    def cells(self, edges: np.ndarray) -> pd.DataFrame:
        """The mean of the known edges in each cell above the diagonal."""
        table = pd.DataFrame({"row": self.rows, "column": self.columns, "value": edges.astype(np.float32)})
        return table[self.rows < self.columns].groupby(["row", "column"], as_index=False).mean()
