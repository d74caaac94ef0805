"""Fit and apply a model."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.edges import Modality, blocks
from bids_connharm.core.errors import listing
from bids_connharm.core.messages import Log
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.model import Model
from bids_connharm.reports.prediction_verdict import saved_model_statement
from bids_connharm.workflows.engine.events import report_progress
from bids_connharm.workflows.mapping import map_file

BLOCK_CELLS = 2**23  # About how many edges are harmonized at a time.


def fit_harmonizers(cohort: Cohort, harmonizers: Iterable[Harmonizer], settings: Mapping[str, Any]) -> Model:
    """A model of these harmonizers, fitted to the whole cohort."""
    fitted = {harmonizer.modality: harmonizer.fit(cohort) for harmonizer in harmonizers}
    return Model(cohort.atlas, fitted, None, tuple(cohort.sites), cohort.measures, settings)


def harmonize_to_disk(model: Model, cohort: Cohort, folder: Path) -> Cohort:
    """What ``model.transform`` gives, but with the new edges mapped from temporary files in ``folder``."""
    modalities = [modality for modality in model.harmonizers if cohort.has(modality).any()]
    if not modalities:
        return model.transform(cohort)
    dtypes = {
        modality: float if modality == "fc" else cohort.edges[modality].dtype for modality in modalities
    }
    with ExitStack() as stack:
        files = {modality: stack.enter_context(TemporaryFile(dir=folder)) for modality in modalities}
        tables = []
        for rows in blocks(len(cohort), cohort.atlas.n_edges, BLOCK_CELLS):
            block = model.transform(cohort.take(rows))
            tables.append(block.scans)
            for modality, file in files.items():
                file.write(np.ascontiguousarray(block.edges[modality], dtypes[modality]).data)
            report_progress("Harmonizing", rows.stop, len(cohort))
        for modality, file in files.items():
            edges = np.frombuffer(map_file(file), dtypes[modality]).reshape(len(cohort), -1)
            cohort = cohort.with_edges(modality, edges)
    notes = pd.concat(tables, ignore_index=True)[[f"{modality}_notes" for modality in modalities]]
    return cohort.with_columns(**notes.fillna(""))


def harmonizers_in_use(model: Model) -> dict[Modality, Harmonizer]:
    """Those that have several sites. One with a single site changes nothing, and waits for added sites."""
    return {modality: each for modality, each in model.harmonizers.items() if len(each.sites_) > 1}


def warn_of_uncalibrated(model: Model, sites: Iterable[str]) -> Log:
    """Say at which of these sites the model asserts no prediction, and how to change that."""
    log, uncalibrated = Log(), sorted(set(sites) & set(model.uncalibrated_sites))
    if model.classifier and uncalibrated:
        log.warn(
            f"No {model.classifier.target} is predicted at site {listing(uncalibrated)}, whose case mix is "
            "unknown: the column predicted is n/a.",
            f"Calibrating a site takes {model.classifier.labels_needed}. Then run group --model DIR "
            "--add-sites into a new output folder.",
        )
    return log


def describe_saved_classifier(model: Model) -> dict[str, Any]:
    """The entries of a run's record that name a saved model's classifier, and say how well it did."""
    if model.classifier is None:
        return {}
    pretrained = model.settings.get("pretrained", False)
    verdict = saved_model_statement(model.classifier.target, model.validation, pretrained)
    return {"classifier": model.classifier.name, "saved_model_verdict": asdict(verdict)}


def predict_by_participant(model: Model, cohort: Cohort) -> pd.DataFrame:
    """The predictions for each harmonized scan, with one participant's scans in memory at a time."""
    participants = cohort.scans.groupby("participant_id").indices.values()
    parts = [model.predictions(cohort.take(rows)).set_axis(rows) for rows in participants]
    return pd.concat(parts).sort_index()
