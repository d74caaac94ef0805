"""The harmonizers that train and apply the autoencoders."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
import xxhash
from sklearn.decomposition import PCA

from bids_connharm import __version__
from bids_connharm.core.device import deterministic, resolve_device, seeded
from bids_connharm.core.edges import blocks
from bids_connharm.core.errors import InputError, TrainingError, listing
from bids_connharm.core.folds import family_groups, person_weights
from bids_connharm.core.state import VALUE, Maybe, Part, State, Weights
from bids_connharm.harmonization.autoencoders.checkpoints import Checkpoint
from bids_connharm.harmonization.autoencoders.network import SiteAutoencoder
from bids_connharm.harmonization.autoencoders.recipes import PRESETS, Recipe
from bids_connharm.harmonization.autoencoders.scaling import EDGE_FLOOR, Scaling
from bids_connharm.harmonization.autoencoders.spread import Stretch
from bids_connharm.harmonization.autoencoders.training import Trainer
from bids_connharm.harmonization.autoencoders.validation import EVALUATION_BATCH_SIZE, hold_out, paired_rows
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.batch import Batch


@dataclass(repr=False, eq=False)
class AutoencoderHarmonizer(Harmonizer):
    """Encodes a scan without its site, and decodes it with the code of the reference.

    ``GraphHarmonizer`` documents the parameters and attributes, which the three architectures share.
    """

    preset: str = "default"
    epochs: int | None = None
    device: str = "auto"
    checkpoint_dir: str | None = None

    architecture: ClassVar[str]  # the key in ``ARCHITECTURES`` and in each preset
    modalities = ("sc",)
    models_presence = True
    min_people = 3

    method_state = State(
        recipe=("recipe_", Part(Recipe)),
        scaling=("scaling_", Part(Scaling)),
        history=("history_", VALUE),
        weights=("weights_", Weights()),
        stretch=("stretch_", Maybe(Part(Stretch))),
    )

    def check_state(self) -> None:
        if self.active_:
            self._trained_network()  # fails if the stored weights do not fit the architecture

    @property
    def recipe(self) -> Recipe:
        """The layer sizes and training settings that ``preset`` and ``epochs`` give."""
        if self.preset not in PRESETS:
            raise InputError(f"There is no preset {self.preset}. Choose from {listing(PRESETS)}.")
        recipe = PRESETS[self.preset][self.architecture]
        if self.epochs is None:
            return recipe
        if not isinstance(self.epochs, Integral) or self.epochs < 1:
            raise InputError(f"The number of epochs is {self.epochs!r}. Give a whole number, at least 1.")
        return replace(recipe, epochs=int(self.epochs))

    def tables(self) -> dict[str, pd.DataFrame]:
        """Tabulate the fit and the training.

        Returns
        -------
        dict of str to pandas.DataFrame
            ``"not_estimable"``, as from :meth:`Harmonizer.tables`, and ``"training_curves"``, with a row
            for each epoch. Unless the model was loaded from a file, ``"embeddings"`` has each training
            scan's first two principal components in the latent space.
        """
        tables = super().tables()
        if not self.active_:
            return tables
        training = {"training_curves": pd.DataFrame(self.history_)}
        if hasattr(self, "_embeddings"):
            training["embeddings"] = self._embeddings
        labels = {"modality": self.modality, "method": self.architecture}
        for name, table in training.items():
            tables[name] = table.assign(**labels)[[*labels, *table.columns]]
        return tables

    def _fit(self, data: Batch) -> None:
        self.recipe_, device = self.recipe, resolve_device(self.device, self.architecture)
        held_out = hold_out(data.scans, self.seed)
        with (
            deterministic(device),
            seeded(device, self.seed),
            _explaining_full_memory(device, self.architecture),
        ):
            self.scaling_ = Scaling.from_scans(data, self.recipe_, self._reference_index)
            network = SiteAutoencoder(self.recipe_, self.scaling_, len(self.atlas_)).to(device)
            checkpoint = None
            if self.checkpoint_dir is not None:
                checkpoint = Checkpoint(self.checkpoint_dir, self._digest(data, held_out, device))
            self.history_ = Trainer(network, data, held_out, self.seed).run(checkpoint)
            self._embeddings = _embeddings(network.eval(), data, held_out)
        self._network = network.cpu()
        self.weights_ = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        self.stretch_: Stretch | None = None
        if self.recipe_.min_spread:
            with torch.no_grad():
                self.stretch_ = Stretch.fit(
                    data, network.standardizer, network.harmonize, self.recipe_.min_spread
                )
        self.notes_ += self._training_notes(data, held_out)

    @torch.no_grad()
    def _adjust(self, batch: Batch) -> np.ndarray:
        network, adjusted = self._trained_network(), np.empty(batch.edges.shape)
        # One scan at a time, since the rounding of a matrix product depends on the size of the batch.
        for row in range(len(batch)):
            scan = network.standardizer(batch.take(slice(row, row + 1)))
            moved = network.harmonize(scan)[0].numpy()
            if self.stretch_:
                moved = self.stretch_(moved, scan.effects[0].numpy(), batch.sites[row])
            adjusted[row] = self.scaling_.to_weights(moved)
        return adjusted

    def _steps(self) -> Iterator[str]:
        recipe = self.recipe_
        yield self.description
        scale = {"counts": "weights", "log": "log(1 + weight)", "roots": "square-root weights"}[recipe.scale]
        yield (
            f"The {self.preset} preset was trained on {scale} for {recipe.epochs} epochs with Adam (learning "
            f"rate {recipe.rate:g}, gradient reversal {recipe.reversal:g}, seed {self.seed})."
        )
        if recipe.deviations:
            yield "Its input was standardized by each site's mean and standard deviation on each edge."
        if len(self.scaling_.slopes):
            yield f"The linear effects of {', '.join(self.transform_columns)} were kept."
        if recipe.residual == "agreed":
            yield (
                "Each scan's reconstruction error was added back, times the ratio of the reference's "
                "standard deviation to the site's, and times the smaller of the edge's two decodings over "
                f"the larger (each plus {EDGE_FLOOR:g} of the mean edge). The change to a scan was then "
                "multiplied by the share of its site's squared distance from the reference that exceeded "
                "sampling noise."
            )
        factors = zip(self.modelled_sites_, self.stretch_.factors, strict=True) if self.stretch_ else ()
        stretched = [
            f"{site} {factor:.2f}" for site, factor in factors if factor > 1 and site != self.reference_name
        ]
        if stretched:
            yield (
                f"Deviations from the site's mean were scaled up to keep {recipe.min_spread:.0%} of the "
                f"reference's spread (factors: {', '.join(stretched)})."
            )
        yield "Results below half of the smallest weight in the reference's scans were set to zero."

    def _trained_network(self) -> SiteAutoencoder:
        """The network, which a loaded model rebuilds from ``weights_`` on first use."""
        if not hasattr(self, "_network"):
            with torch.random.fork_rng([]):
                network = SiteAutoencoder(self.recipe_, self.scaling_, len(self.atlas_))
            network.load_state_dict({name: torch.tensor(array) for name, array in self.weights_.items()})
            self._network = network.eval()
        return self._network

    def _digest(self, data: Batch, held_out: np.ndarray, device: torch.device) -> str:
        """A checkpoint name that hashes everything which the trained weights depend on."""
        machine = (__version__, torch.__version__, device.type, torch.get_num_threads())
        digest = xxhash.xxh3_128(repr((self.recipe_, self.seed, self._reference_index, machine)).encode())
        people = (
            family_groups(data.scans),
            person_weights(data.scans),
            held_out,
            paired_rows(data.scans[held_out]),
        )
        for array in (*data.edges, data.sites, data.covariates, *people):
            digest.update(array.tobytes())
        return f"{self.architecture}-{digest.hexdigest()}"

    def _training_notes(self, data: Batch, held_out: np.ndarray) -> list[str]:
        name, recipe = self.architecture, self.recipe_
        if held_out.any():
            chosen = next(record["epoch"] for record in self.history_ if record["chosen"])
            n_people = data.scans["participant_id"][held_out].nunique()
            pairs = ", their scans at other sites" if len(paired_rows(data.scans[held_out])) else ""
            outcome = "training was finished from there, on everyone" if recipe.finishing else "it was kept"
            notes = [
                f"{name} ({self.preset} preset) trained for {recipe.epochs} epochs. Epoch {chosen} was best "
                f"on {n_people} held-out people, by reconstruction{pairs} and site means; {outcome}."
            ]
        else:
            notes = [f"The sites are too small to hold people out, so the last epoch of {name} was kept."]
        usual = PRESETS[self.preset][name].epochs
        if recipe.epochs < usual:
            notes.append(f"The preset has {usual} epochs. With {recipe.epochs}, site effects may remain.")
        if data.covariates.shape[1] and not recipe.deviations:
            notes.append(
                f"The {self.preset} preset ignores covariates, and so does not protect their effects."
            )
        return notes


def _description(network: str) -> str:
    return (
        f"Structural connectomes were harmonized with a site-conditioned adversarial {network} autoencoder "
        "adapted from earlier work [@patel2025], which encodes each scan without its site and decodes it "
        "with the code of the reference."
    )


@dataclass(repr=False, eq=False)
class GraphHarmonizer(AutoencoderHarmonizer):
    """The graph autoencoder, ``"gae"``: Chebyshev convolutions on each scan's own graph.

    An adversarial site classifier trains the encoder to hide the site, and the decoder rebuilds the scan with
    the code of the reference. A site needs three people to be modelled, and no site can be added later. The
    manual gives the model in :doc:`/methods/networks`.

    Parameters
    ----------
    modality : {"sc"}, default="sc"
        This method works on SC alone.
    reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.
    preset : {"default", "paper"}, default="default"
        ``"paper"`` has the published layer sizes and settings. It ignores covariates, and takes days to train
        on a CPU.
    epochs : int, optional
        The number of epochs, in place of the preset's 30 or 1,000.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to train. Scans are always harmonized on the CPU.
    checkpoint_dir : str, optional
        A folder for checkpoints, from which a killed training resumes. Any number of fits may share it.

    Attributes
    ----------
    history_ : list of dict
        Each epoch's losses, as in the table ``"training_curves"`` of :meth:`tables`.
    weights_ : dict of str to ndarray
        The trained network's parameters, by their names in torch.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.

    References
    ----------
    Patel, J. et al. (2025). Structural connectome harmonization using deep learning: The strength of graph
    neural networks. arXiv:2507.13992. https://doi.org/10.48550/arXiv.2507.13992
    """

    architecture = "gae"
    description = _description("graph")


@dataclass(repr=False, eq=False)
class ConvolutionalHarmonizer(AutoencoderHarmonizer):
    """The convolutional autoencoder, ``"cae"``: a ResNet that reads the matrix as an image.

    Parameters
    ----------
    modality : {"sc"}, default="sc"
        This method works on SC alone.
    reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.
    preset, epochs, device, checkpoint_dir
        See :class:`GraphHarmonizer`.

    Attributes
    ----------
    history_ : list of dict
        Each epoch's losses.
    weights_ : dict of str to ndarray
        The trained network's parameters.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.
    GraphHarmonizer : The same framework and training, with a graph network.

    References
    ----------
    Patel, J. et al. (2025). Structural connectome harmonization using deep learning: The strength of graph
    neural networks. arXiv:2507.13992. https://doi.org/10.48550/arXiv.2507.13992
    """

    architecture = "cae"
    description = _description("convolutional")


@dataclass(repr=False, eq=False)
class DenseHarmonizer(AutoencoderHarmonizer):
    """The fully connected autoencoder, ``"fae"``: dense layers on the vector of edges.

    Parameters
    ----------
    modality : {"sc"}, default="sc"
        This method works on SC alone.
    reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.
    preset, epochs, device, checkpoint_dir
        See :class:`GraphHarmonizer`.

    Attributes
    ----------
    history_ : list of dict
        Each epoch's losses.
    weights_ : dict of str to ndarray
        The trained network's parameters.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.
    GraphHarmonizer : The same framework and training, with a graph network.

    References
    ----------
    Patel, J. et al. (2025). Structural connectome harmonization using deep learning: The strength of graph
    neural networks. arXiv:2507.13992. https://doi.org/10.48550/arXiv.2507.13992
    """

    architecture = "fae"
    description = _description("fully connected")


@contextmanager
def _explaining_full_memory(device: torch.device, name: str) -> Iterator[None]:
    """Turn an out-of-memory error into a ``TrainingError``."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch raises a plain RuntimeError, which only its text identifies.
        cpu_is_full = "allocate memory" in str(error)
        if not (cpu_is_full or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise TrainingError(
            f"Training {name} ran out of memory on the {device.type.upper()} device; no model was kept. "
            "Use the default preset, a coarser atlas, or a machine with more memory."
        ) from error


@torch.no_grad()
def _embeddings(network: SiteAutoencoder, data: Batch, held_out: np.ndarray) -> pd.DataFrame:
    """Each scan's first two principal components of the encoding that the site classifier reads."""
    parts = (data.take(rows) for rows in blocks(len(data), 1, EVALUATION_BATCH_SIZE))
    summaries = torch.cat([network.encode(network.standardizer(part)).summary.cpu() for part in parts])
    first, second = PCA(2, random_state=0).fit_transform(summaries.double().numpy()).T
    scans = data.scans.filter(["participant_id", "session_id", "site"]).reset_index(drop=True)
    return scans.assign(held_out=held_out, latent_1=first, latent_2=second)
