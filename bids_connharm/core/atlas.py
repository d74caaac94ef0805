"""Named regions, by which every matrix is aligned."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import pandas as pd

from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.known_atlases import hemisphere_in_name, look_up_regions
from bids_connharm.core.state import VALUE, Array, ListOf, Maybe, Part, State, Stateful

MAX_REGIONS = 2000
MIDLINE_MM = 2  # A centre this close to x = 0 is in neither hemisphere.
MIN_SHARE_PER_SIDE = 0.3  # With fewer centres on one side of x = 0, that is not the midline.


@dataclass(frozen=True)
class Atlas(Stateful):
    """The named regions of a parcellation, in the order of a matrix's rows.

    Parameters
    ----------
    name : str
        The name of the parcellation.
    regions : tuple of str
        From 2 to 2,000 distinct region names. Scans and models are matched by these.
    coordinates : numpy.ndarray of shape (n_regions, 3), optional
        The centre of each region in mm, for drawing.
    network_labels : tuple of str, optional
        The network of each region, or empty text. It overrides what is known from the region's name, and is
        not kept in a saved model.
    """

    name: str
    regions: tuple[str, ...]
    coordinates: np.ndarray | None = field(default=None, compare=False, repr=False)
    network_labels: tuple[str, ...] = field(default=(), compare=False, repr=False)

    state = State(
        name=("name", VALUE),
        regions=("regions", ListOf(VALUE, "n_own_regions", tuple)),
        coordinates=("coordinates", Maybe(Array("n_own_regions", 3))),
    )

    def __post_init__(self) -> None:
        if not 2 <= len(self) <= MAX_REGIONS:
            raise InputError(f"Atlas {self.name} has {len(self)} regions; 2 to {MAX_REGIONS} are supported.")
        if len(self.network_labels) not in (0, len(self)):
            raise InputError(
                f"Atlas {self.name} has {len(self)} regions, but {len(self.network_labels)} network labels."
            )
        if len(set(self.regions)) < len(self):
            repeated = [region for region, count in Counter(self.regions).items() if count > 1]
            raise InputError(
                f"Atlas {self.name} repeats the region names {listing(repeated)}. Give each its own name."
            )

    def __len__(self) -> int:
        return len(self.regions)

    @property
    def n_edges(self) -> int:
        """The number of pairs of regions."""
        return len(self) * (len(self) - 1) // 2

    @property
    def hemispheres(self) -> tuple[str | None, ...]:
        """Each region's side, "L", "R" or None: from its name or, if no name tells, from its coordinates."""
        named = tuple(map(hemisphere_in_name, self.regions))
        if any(named) or self.coordinates is None:
            return named
        x = self.coordinates[:, 0]
        if min((x < 0).mean(), (x > 0).mean()) < MIN_SHARE_PER_SIDE:
            return named
        return tuple("L" if value < -MIDLINE_MM else "R" if value > MIDLINE_MM else None for value in x)

    @property
    def networks(self) -> tuple[str | None, ...]:
        """Each region's network, such as "Default": its label, or else that in a known atlas, or None."""
        pairs = zip_longest(self.network_labels, look_up_regions(self.regions))
        return tuple(label or known.network for label, known in pairs)

    @property
    def centres(self) -> np.ndarray:
        """The ``coordinates``, or else those of a known atlas in MNI space. An unknown centre is NaN."""
        if self.coordinates is not None:
            return self.coordinates
        return np.array([region.centre for region in look_up_regions(self.regions)])

    def edge_positions(self, part: "Atlas") -> np.ndarray:
        """Locate the edges of another atlas among this one's.

        Parameters
        ----------
        part : Atlas
            Some or all of these regions, in any order.

        Returns
        -------
        numpy.ndarray of int, shape (part.n_edges,)
            Positions in this atlas's upper triangle.
        """
        position = {region: k for k, region in enumerate(self.regions)}
        ends = np.array([position[region] for region in part.regions])[
            np.array(np.triu_indices(len(part), 1))
        ]
        low, high = ends.min(0), ends.max(0)
        return low * len(self) - low * (low + 1) // 2 + high - low - 1


STORED_ATLAS = Part(Atlas, defines=lambda atlas: {"n_regions": len(atlas), "n_edges": atlas.n_edges})


def grouped_order(hemispheres: Sequence[str | None], networks: Sequence[str | None]) -> np.ndarray:
    """The regions by hemisphere, left first, then by network as they first occur. Unknown ones go last."""
    sides = np.array([{"L": 0, "R": 1}.get(side or "", 2) for side in hemispheres])
    codes, names = pd.factorize(np.array([network or None for network in networks], object))
    return np.lexsort([np.where(codes < 0, len(names), codes), sides])


def is_numbered(atlas: Atlas) -> bool:
    """Whether the regions have no names, and are called by their rows: 1, 2, 3 and so on."""
    return atlas.regions == tuple(str(row + 1) for row in range(len(atlas)))
