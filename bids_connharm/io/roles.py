"""Give each role, such as age or site, to the column of the study table that has it under another name."""

import re

import pandas as pd

from bids_connharm.core.columns import AS_DESCRIBED, ROLES, columns_with_role
from bids_connharm.core.messages import Log
from bids_connharm.core.values import mask_missing_labels, parse_number
from bids_connharm.io.tables import column_key

# Rows are joined to the files by these, before the other roles are given.
KEY_ROLES = ("participant_id", "session_id")
# A column with one of these names is the site only if it is filled in for every scan.
VAGUE_SITE_NAMES = ("center", "centre", "scanner")
# A column called group is the diagnosis only if it holds one of these words.
CLINICAL_WORDS = re.compile(
    r"\b(controls?|ctrl|ctl|con|hc|nc|cn|td|tdc|healthy|neurotypical|patients?|pat|cases?)\b", re.IGNORECASE
)


def assign_roles(
    table: pd.DataFrame, named: dict[str, list[str]], pooled: bool, log: Log
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Copy columns to the names of their roles, choosing within each dataset.

    ``named`` has the columns that options name for a role; a role with none is not looked for. Returns the
    table, and the role of each column that was copied.
    """
    table = table.copy()
    roles: dict[str, str] = {}
    datasets = table["dataset"].fillna("") if pooled else pd.Series("", table.index)
    # In a pooled study, the rows without a dataset are of people who have no files.
    parts = [(dataset, part) for dataset, part in table.groupby(datasets) if dataset or not pooled]
    for role in (role for role in ROLES if role not in KEY_ROLES):
        chosen = set()
        for dataset, part in parts:
            candidates = named[role] if role in named else _candidates(role, part)
            if not candidates:
                continue
            name, *rivals = candidates
            chosen.add(name)
            if name == role:
                continue
            for form in ("", AS_DESCRIBED):
                copied = part.get(name + form, part[name])
                table[role + form] = copied.reindex(table.index).where(
                    datasets == dataset, table.get(role + form)
                )
            choice = f"Column {name}{f' of dataset {dataset}' if pooled else ''} is read as {role}."
            if rivals:
                log.warn(
                    f"{choice} It could also be {' or '.join(rivals)}.",
                    f"To use another, rename it to {role}.",
                )
            else:
                log.choices.append(choice)
        roles |= dict.fromkeys(chosen - {role}, role)
    return table, roles


def _candidates(role: str, table: pd.DataFrame) -> list[str]:
    """The columns whose names and cells suit a role, the best first. The role's own name has no rivals."""
    filled = [name for name in columns_with_role(role, table) if mask_missing_labels(table[name]).count()]
    if role in filled:
        return [role]
    return [name for name in filled if _suits(role, name, table)]


def _suits(role: str, name: str, table: pd.DataFrame) -> bool:
    cells = mask_missing_labels(table[name])
    if role in ("age", "mean_fd", "dwi_mean_fd"):
        return cells.dropna().map(parse_number).notna().any()
    if role == "site" and column_key(name) in VAGUE_SITE_NAMES:
        return bool(cells[table["source_id"].notna()].notna().all())
    if column_key(name) == "group":
        texts = {*cells.dropna(), *table[name + AS_DESCRIBED].dropna()}
        return any(CLINICAL_WORDS.search(text.replace("_", " ")) for text in texts)
    if role == "visit":
        # A value that is given once for each person would put all their sessions on one occasion.
        counts = table.groupby("participant_id")[["session_id", name]].nunique().max()
        return bool(counts[name] > 1 or counts["session_id"] <= 1)
    return True
