"""The section on one modality: its held-out scores, and its sites before and after harmonization."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from bids_connharm.core.errors import listing
from bids_connharm.evaluation.harmonization.summary import (
    BOX_QUANTILES,
    MAX_SCANS_PER_SITE,
)
from bids_connharm.reports.charts import plots
from bids_connharm.reports.charts.brain import glass_brain_plot
from bids_connharm.reports.charts.canvas import STAGE_COLOURS, colour_legend
from bids_connharm.reports.charts.heatmaps import (
    DIVERGING,
    SEQUENTIAL,
    ColourScale,
    connectivity_scale,
)
from bids_connharm.reports.charts.matrices import MatrixAxis, MatrixPanel, matrix_grid
from bids_connharm.reports.charts.rows import box_plot, violin_plot
from bids_connharm.reports.formatting import MODALITY_NAMES, as_heading, with_and
from bids_connharm.reports.inputs import ResultTables, atlas_axis, boolean_column, string_column
from bids_connharm.reports.page import BulletList, Chart, Element, Section
from bids_connharm.reports.sections.scores import harmonization_scores

# What is drawn from site_summary.tsv, graph_global.tsv and training_curves.tsv, with the panels' titles.
_SUMMARY_TITLES = {
    "total": "Total weight",
    "density": "Density",
    "mean": "Mean correlation",
    "sd": "SD of correlations",
}
_GRAPH_METRIC_TITLES = {
    "mean_strength": "Strength",
    "mean_closeness": "Closeness",
    "mean_clustering": "Clustering",
    "mean_local_efficiency": "Local efficiency",
    "global_efficiency": "Global efficiency",
    "path_length": "Path length",
    "modularity": "Modularity",
    "mean_participation": "Participation",
}
_CURVE_TITLES = {
    "reconstruction_loss": "Reconstruction loss",
    "validation_loss": "Held-out loss",
    "site_loss": "Adversary's loss",
    "site_accuracy": "Adversary's accuracy",
}

# Matrices by their site, which is empty for one of the whole study, and by the title of their stage.
_Matrices = dict[tuple[str, str], np.ndarray]


def connectivity_section(tables: ResultTables, modality: str, site_colours: dict[str, str]) -> Section:
    def table(name: str) -> pd.DataFrame:
        return tables.rows(name, modality=modality)

    axis, atlas = table("matrix_axis"), tables.rows("regions")
    is_sorted = boolean_column(axis, "sorted").any()
    # Cells that average neighbouring regions can only stay in the order that they have.
    regions = atlas_axis(tables, sort=is_sorted or len(axis) == len(atlas))
    if is_sorted and regions.order is not None:
        atlas, regions = atlas.iloc[regions.order], replace(regions, order=None)
    elements: list[Element] = [
        *harmonization_scores(tables, modality),
        *_not_estimable(table("not_estimable")),
        *_distributions(table("site_summary"), table("edge_distribution"), modality),
        *_mean_and_site_effect(table("matrix_panels"), axis, regions, modality),
        *_site_effect_by_region(table("matrix_panels"), axis, atlas),
        *_site_differences(table("matrix_panels"), axis, regions),
        *(_graph_metrics(tables.rows("graph_global")) if modality == "sc" else ()),
        *_spectra(table("spectra"), site_colours),
        *_embedding(table("embedding"), table("site_summary"), site_colours),
        *_training_curves(table("training_curves")),
        *_latent_space(table("embeddings"), site_colours),
    ]
    return Section(modality, MODALITY_NAMES[modality], elements, modality.upper())


def _was_harmonized(table: pd.DataFrame) -> bool:
    return bool((table["stage"] == "after").any())


def _has_several_sites(table: pd.DataFrame) -> bool:
    return string_column(table, "site").nunique() > 1


def _by_stage(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rows of each stage, under its title."""
    if not _was_harmonized(table):
        return {"As assembled": table}
    return {as_heading(stage): table[table["stage"] == stage] for stage in ("before", "after")}


def _site_legend(table: pd.DataFrame, colours: dict[str, str]) -> dict[str, str]:
    sites = set(table["site"])
    if len(sites) < 2:
        return {}
    return colour_legend({site: colour for site, colour in colours.items() if site in sites})


def _not_estimable(edges: pd.DataFrame) -> Iterator[BulletList]:
    if edges.empty:
        return
    counts = listing(f"{site}: {number:,}" for site, number in edges["site"].value_counts().items())
    note = (
        "No site effect was estimated for edges that are absent throughout a site, or throughout its "
        f"reference ({counts}). They are listed in group/not_estimable.tsv."
    )
    yield BulletList("", [note])


def _distributions(summary: pd.DataFrame, percentiles: pd.DataFrame, modality: str) -> Iterator[Chart]:
    if not _has_several_sites(summary):
        return
    panels = {
        _SUMMARY_TITLES[measure]: rows
        for measure, rows in summary.groupby("measure", sort=False)
        if measure in _SUMMARY_TITLES
    }
    edges_title = "Weights of present edges" if modality == "sc" else "Correlations of all edges"
    if len(percentiles):
        quantiles = [
            (site, stage, *np.interp(list(BOX_QUANTILES.values()), rows["quantile"], rows["value"]))
            for (site, stage), rows in percentiles.groupby(["site", "stage"])
        ]
        panels[edges_title] = pd.DataFrame(quantiles, columns=["site", "stage", *BOX_QUANTILES])
    caption = "The median, the middle half and the middle 90%. "
    if _was_harmonized(summary):
        caption += (
            "After harmonization, sites should line up and keep their widths; bars that shrink to points "
            "mean that individual differences were lost. Any method looks good on the scans that it was "
            "fitted on, so judge it on held-out people."
        )
    else:
        caption += (
            "Sites that lie apart differ in their scanners or their people; a wide bar suggests mixed "
            "protocols or failed scans."
        )
    if len(percentiles) and (summary["n_scans"] > MAX_SCANS_PER_SITE).any():
        caption += f" The last panel is from a sample of up to {MAX_SCANS_PER_SITE} scans a site."
    svg = box_plot(panels, log_scale=[edges_title] if modality == "sc" else [])
    legend = STAGE_COLOURS if _was_harmonized(summary) else {}
    yield Chart("Distributions by site", svg, caption, ["site_summary", "edge_distribution"], legend)


def _mean_and_site_effect(
    cells: pd.DataFrame, axis: pd.DataFrame, regions: MatrixAxis, modality: str
) -> Iterator[Chart]:
    if cells.empty:
        return
    means = _matrices(cells, "mean", len(axis), diagonal=1.0 if modality == "fc" else 0.0)
    scale = connectivity_scale(modality, list(means.values()))
    panels = [MatrixPanel(f"Mean, {stage}", matrix, scale) for (_, stage), matrix in means.items()]
    averaged = ", with neighbours averaged" if _is_averaged(axis) else ""
    absent = "white is no connection and " if modality == "sc" else ""
    title = "The mean connectome"
    caption = (
        f"Regions are {regions.order_name}{averaged}. In the mean, {absent}grey is missing, and stripes "
        "point to regions that failed in many scans."
    )
    site_shares = _matrices(cells, "site_effect", len(axis))
    if site_shares:
        scale = ColourScale(SEQUENTIAL, 0, _colour_limit(site_shares), "share of variance", missing="white")
        panels += [
            MatrixPanel(f"Between sites, {stage}", matrix, scale)
            for (_, stage), matrix in site_shares.items()
        ]
        title += " and the site effect"
        caption += " Between sites, dark cells are edges that differ most, and white ones do not vary."
    if _was_harmonized(cells):
        caption += (
            " Any that stay dark keep a site effect, or a covariate effect. New scans keep more of the site "
            "effect than those that the harmonizer was fitted on."
        )
    yield Chart(title, matrix_grid(panels, max(3, len(panels)), regions), caption, ["matrix_panels"])


def _is_averaged(axis: pd.DataFrame) -> bool:
    return bool((axis["first_region"] != axis["last_region"]).any())


def _site_effect_by_region(cells: pd.DataFrame, axis: pd.DataFrame, regions: pd.DataFrame) -> Iterator[Chart]:
    if cells.empty or "x" not in regions:
        return
    shares = _matrices(cells, "site_effect", len(axis), diagonal=np.nan)
    if not shares:
        return
    row_means = pd.DataFrame(next(iter(shares.values()))).mean().to_numpy()
    rows = regions["name"].isin(axis["first_region"]).cumsum() - 1
    located = regions.assign(share=row_means[rows]).dropna(subset=["x", "share"])
    if located.empty:
        return
    svg = glass_brain_plot(located, located["share"], "Share of variance between sites")
    caption = "Each region's mean over its connections, before any harmonization"
    if _is_averaged(axis):
        caption += "; some neighbours in the matrix share a value."
    else:
        caption += f". It is largest in {with_and(list(located.nlargest(3, 'share')['name']))}."
    caption += " Check a finding in the darkest regions site by site."
    yield Chart("Where the sites differ", svg, caption, ["matrix_panels"])


def _site_differences(cells: pd.DataFrame, axis: pd.DataFrame, regions: MatrixAxis) -> Iterator[Chart]:
    if cells.empty:
        return
    differences = _matrices(cells, "site_difference", len(axis))
    if not differences:
        return
    limit = _colour_limit(differences)
    scale = ColourScale(DIVERGING, -limit, limit, "within-site SDs", missing="white")
    panels = [
        MatrixPanel(f"{site}, {stage}", matrix, scale, has_colour_bar=False)
        for (site, stage), matrix in differences.items()
    ]
    n_sites = len({site for site, _ in differences})
    panels[-n_sites] = replace(panels[-n_sites], has_colour_bar=True)  # where the last stage starts
    caption = "Each site's mean minus the overall mean, for up to four sites that differed most. "
    if _was_harmonized(cells):
        caption += "A pattern that stays is a remaining site effect, or a covariate effect that was kept."
    else:
        caption += "Strong colour is a site effect, a difference in case mix or, at a small site, chance."
    columns = 4 if n_sites == 2 else max(n_sites, 3)
    yield Chart("How sites differ", matrix_grid(panels, columns, regions), caption, ["matrix_panels"])


def _matrices(cells: pd.DataFrame, panel: str, size: int, diagonal: float = 0.0) -> _Matrices:
    """Rebuild the matrices of one kind of panel from matrix_panels.tsv, those before harmonization first."""
    matrices = {}
    for stage, table in _by_stage(cells).items():
        for site, rows in table[table["panel"] == panel].fillna({"site": ""}).groupby("site"):
            matrix = np.diag(np.full(size, diagonal))
            matrix[rows["row"], rows["column"]] = matrix[rows["column"], rows["row"]] = rows["value"]
            matrices[site, stage.lower()] = matrix
    return matrices


def _colour_limit(matrices: _Matrices) -> float:
    """The 99th percentile of the absolute values, rounded, as the end of a colour scale."""
    magnitudes = np.nan_to_num(np.abs(list(matrices.values())))
    return float(f"{np.quantile(magnitudes, 0.99):.2g}") or 1.0


def _graph_metrics(table: pd.DataFrame) -> Iterator[Chart]:
    titles = {
        column: title
        for column, title in _GRAPH_METRIC_TITLES.items()
        if column in table and table[column].notna().any()
    }
    if not titles:
        return
    caption = (
        "The distribution over scans, with its median; nodal metrics are averaged over regions. Dots are "
        "outliers within their site, drawn at the end of the axis if they lie beyond it: check those scans."
    )
    legend = {}
    if _was_harmonized(table):
        caption += " A site that stands apart afterwards still differs in topology, even if its edges agree."
        legend = {"before (above)": STAGE_COLOURS["before"], "after (below)": STAGE_COLOURS["after"]}
    yield Chart("Graph metrics", violin_plot(table, titles), caption, ["graph_global"], legend)


def _spectra(table: pd.DataFrame, colours: dict[str, str]) -> Iterator[Chart]:
    if table.empty or not (table["mean"] > 0).any():
        return
    caption = (
        f"The mean over a sample of up to {MAX_SCANS_PER_SITE} scans a site, with the SD where sites are "
        "few. A steep drop at the left means regions that are barely connected."
    )
    if _has_several_sites(table):
        caption += " Curves that lie apart suggest a site effect on the whole graph."
    svg = plots.spectrum_plot(_by_stage(table), colours)
    yield Chart("Laplacian spectrum", svg, caption, ["spectra"], _site_legend(table, colours))


def _count_scans(summary: pd.DataFrame) -> int:
    return int(summary.groupby("site")["n_scans"].first().sum())


def _embedding(table: pd.DataFrame, summary: pd.DataFrame, colours: dict[str, str]) -> Iterator[Chart]:
    several_sites, repeated_scans = _has_several_sites(table), boolean_column(table, "repeated").any()
    if not several_sites and not repeated_scans:
        return
    n_drawn, n_scans = (table["stage"] == "before").sum(), _count_scans(summary)
    scans = f"a sample of {n_drawn:,} of the {n_scans:,} scans" if n_drawn < n_scans else "every scan"
    caption = f"Similar scans lie close together (t-SNE of {scans}; distances between clusters mean little)."
    if several_sites:
        caption += " Clusters of one colour suggest a site effect, but mixed colours do not rule one out."
    if repeated_scans:
        caption += " Lines join one person's scans: long ones suggest that people are hard to identify."
    svg = plots.embedding_plot(_by_stage(table), colours)
    yield Chart("Scans by site and person", svg, caption, ["embedding"], _site_legend(table, colours))


def _training_curves(epochs: pd.DataFrame) -> Iterator[Chart]:
    if epochs.empty:
        return
    titles = {column: title for column, title in _CURVE_TITLES.items() if epochs[column].notna().any()}
    svg = plots.training_plot(epochs, titles, epochs["epoch"][boolean_column(epochs, "chosen")])
    caption = (
        "The dashed line is the epoch chosen. A held-out loss still falling at the end calls for more "
        "epochs; an adversary that stays accurate means that the site can still be read from the encoding."
    )
    yield Chart(f"Training of {epochs['method'].iloc[0]}", svg, caption, ["training_curves"])


def _latent_space(latent: pd.DataFrame, colours: dict[str, str]) -> Iterator[Chart]:
    if latent.empty:
        return
    svg = plots.embedding_plot({"": latent.rename(columns={"latent_1": "x", "latent_2": "y"})}, colours)
    caption = (
        "The first two principal components of the encoder's output; lines join one person's scans. "
        "If sites lie apart, the encoder kept their effect; if they overlap, other components may "
        f"still hold it.{plots.sampling_note(latent)}"
    )
    yield Chart("Latent space", svg, caption, ["embeddings"], _site_legend(latent, colours))
