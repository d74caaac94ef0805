"""Training the networks, on simulated studies."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional
from torch.testing import assert_close

from bids_connharm.core.errors import InputError, TrainingError
from bids_connharm.core.folds import family_groups
from bids_connharm.harmonization import make_harmonizer
from bids_connharm.harmonization.autoencoders import checkpoints, recipes, training
from bids_connharm.harmonization.autoencoders.augmentation import ScanSampler, augmented
from bids_connharm.harmonization.autoencoders.network import SiteAutoencoder
from bids_connharm.harmonization.autoencoders.scaling import Scaling
from bids_connharm.harmonization.autoencoders.validation import hold_out, paired_rows
from bids_connharm.harmonization.batch import Batch
from bids_connharm.model import Model, load_model
from bids_connharm.simulation.study import simulate_study
from tests.harmonization._studies import N_REGIONS, assert_valid, at, study, touching, with_cells

STUDY = study({"A": 24, "B": 24}, strength={"B": 2}, typical=100)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def network(method="gae", **options):
    return make_harmonizer("sc", method, **{"epochs": 2, "device": "cpu"} | options)


def as_batch(cohort):
    sites = pd.factorize(cohort.scans["site"], sort=True)[0]
    return Batch(cohort.edges["sc"], sites, np.zeros((len(cohort), 0)), cohort.scans)


def untrained(recipe, cohort=STUDY):
    torch.manual_seed(0)
    return SiteAutoencoder(recipe, Scaling.from_scans(as_batch(cohort), recipe, None), len(cohort.atlas))


def shape_gap(first, second):
    """How far two groups' mean connectomes differ in more than their totals."""
    return np.abs(first.mean(0) / first.mean() - second.mean(0) / second.mean()).mean()


@cache
def trained(method):
    return network(method, reference_site="A", epochs=12).fit(STUDY)


@pytest.fixture
def short_paper(monkeypatch):
    for name, recipe in recipes.PAPER.items():
        monkeypatch.setitem(recipes.PAPER, name, replace(recipe, draws_per_site=16))


# What is learned


@pytest.mark.parametrize("method", ["gae", "cae", "fae"])
def test_a_site_moves_to_the_reference_and_individual_differences_are_kept(method):
    before, after = (cohort.edges["sc"] for cohort in (STUDY, trained(method).transform(STUDY)))
    assert shape_gap(after[24:], before[:24]) < 0.4 * shape_gap(before[24:], before[:24])
    assert after[24:].mean() == pytest.approx(before[:24].mean(), rel=0.05)
    own_before, own_after = (np.sqrt(edges[24:]) - np.sqrt(edges[24:]).mean(0) for edges in (before, after))
    assert np.corrcoef(own_before.ravel(), own_after.ravel())[0, 1] > 0.9


def test_a_site_that_disagrees_with_the_reference_on_every_edge_keeps_its_spread():
    factors = 4 ** np.random.default_rng(0).choice([-1.0, 1.0], STUDY.atlas.n_edges)
    cohort = study({"A": 60, "B": 120}, typical=100)
    cohort = cohort.with_edges("sc", cohort.edges["sc"] * np.where(at(cohort, "B")[:, None], factors, 1))
    model = network(reference_site="A", epochs=6).fit(cohort.take(slice(120)))

    def spread():
        at_a, _, new = np.split(model.transform(cohort).edges["sc"], 3)
        return np.abs(new - new.mean(0)).sum() / np.abs(at_a - at_a.mean(0)).sum()

    assert 0.9 <= spread() <= 1.05
    assert "95% of the reference's spread (factors: B " in model.methods_text()
    model.stretch_ = None
    assert spread() < 0.8


@pytest.mark.parametrize("site_layer", [True, False])
def test_a_sites_code_alone_moves_the_decoded_scans_toward_that_site(site_layer):
    data = as_batch(STUDY)
    model = untrained(replace(recipes.DEFAULT["gae"], epochs=12, site_layer=site_layer))
    training.Trainer(model, data, np.zeros(len(data), bool), seed=0).run(None)
    scans, means = model.eval().standardizer(data.take(slice(24))), model.standardizer.means
    for site in (0, 1):
        decoded = model.decode(model.encode(scans), torch.full((24,), site), scans.effects)
        distances = (decoded.mean(0) - means).abs().mean(1)
        assert distances[site] < 0.6 * distances[1 - site]


def test_the_site_loss_has_a_reversed_gradient_in_the_encoder_but_not_in_the_classifier():
    model = untrained(recipes.DEFAULT["gae"]).eval()
    scans = model.standardizer(as_batch(STUDY))
    weights = [model.body.encoder[0].lins[0].weight, model.classifier[0].weight]
    plain, reversed_ = (
        torch.autograd.grad(functional.cross_entropy(logits, scans.sites), weights)
        for logits in (model.classifier(model.encode(scans).summary), model(scans, 0.4)[1])
    )
    assert_close(reversed_, (-0.4 * plain[0], plain[1]), atol=1e-8, rtol=1e-3)


def test_the_published_loss_weights_present_edges_separately_and_adds_a_presence_term():
    truth, decoded = torch.tensor([[4.0, 8, 0, 0, 99]]), torch.tensor([[5.0, 5, -1, 2, 0]])
    entropy = functional.softplus(torch.tensor([-5.0, -5, -1, 2])).mean()
    loss = untrained(recipes.PAPER["gae"]).loss(decoded, truth, truth < 99)
    assert_close(loss, 2.5 * 2 + 1.5 + 0.3 * entropy)


def test_the_rate_falls_by_a_tenth_after_five_epochs_without_improvement():
    factors = [training.plateau_factor([3, 2, *[2] * stalled]) for stalled in (4, 5, 10)]
    assert factors == pytest.approx([1, 0.9, 0.81])


def test_augmentation_takes_each_edge_from_one_of_two_scans_of_a_site():
    data, rng = as_batch(STUDY), np.random.default_rng(0)
    own = data.take(slice(16, 32))
    others = data.take(ScanSampler(data, np.arange(len(data))).draw(own.sites, rng))
    mixed = augmented(untrained(recipes.PAPER["gae"]), own, others, rng).truth.numpy()
    assert_array_equal(others.sites, own.sites)
    assert ((mixed == own.edges) | (mixed == others.edges)).all()
    assert (mixed == own.edges)[own.edges != others.edges].mean() == pytest.approx(0.5, abs=0.1)


def test_an_age_effect_that_is_confounded_with_site_is_kept():
    ages = np.r_[np.linspace(20, 50, 24), np.linspace(40, 70, 24)]
    cohort = STUDY.with_columns(age=ages)
    cohort = cohort.with_edges("sc", STUDY.edges["sc"] * np.where(touching(0), (ages[:, None] / 45) ** 2, 1))
    ratios = []
    for covariates in (["age"], []):
        edges = network(covariates=covariates, epochs=9).fit_transform(cohort).edges["sc"][:, touching(0)]
        ratios.append(edges[24:].mean() / edges[:24].mean())
    assert ratios[0] == pytest.approx((ages[24:] ** 2).mean() / (ages[:24] ** 2).mean(), rel=0.25)
    assert ratios[1] < 1.3


def test_the_unit_of_real_valued_weights_does_not_matter_and_they_stay_sparse():
    cohort = study({"A": 12, "B": 12}, typical=1)
    small, large = (
        network().fit_transform(cohort.with_edges("sc", cohort.edges["sc"].astype(float) * unit)).edges["sc"]
        / unit
        for unit in (1.1 * 2.0**-30, 1.1 * 2.0**20)
    )
    assert_allclose(small, large)
    assert (small > 0).mean() == pytest.approx((cohort.edges["sc"] > 0).mean(), abs=0.1)


@pytest.mark.parametrize("method", ["gae", "cae", "fae"])
@pytest.mark.usefixtures("short_paper")
def test_the_paper_preset_trains_with_missing_cells_and_notes_its_limits(method):
    cohort = with_cells(study({"A": 4, "B": 3}), "sc", [0, 5], touching(1), np.nan)
    model = network(method, preset="paper", epochs=1, covariates=["age"])
    assert_valid(model.fit_transform(cohort), cohort, "sc")
    assert all(text in " ".join(model.notes_) for text in ("1000 epochs", "ignores covariates", "too small"))


def test_a_scan_gives_exactly_the_same_numbers_alone():
    cohort = STUDY.with_edges("sc", STUDY.edges["sc"] * 0.937)
    together = trained("gae").transform(cohort).edges["sc"]
    assert_array_equal(trained("gae").transform(cohort.take([30])).edges["sc"][0], together[30])


# Choosing the epoch


def test_whole_families_are_held_out_and_nobody_from_a_small_site():
    scans = simulate_study({"A": 30, "B": 30, "C": 3}, n_regions=4, sessions=2).cohort.scans
    scans = scans.assign(family_id=pd.factorize(scans["participant_id"])[0] // 2)
    for seed in range(8):
        held_out, groups = hold_out(scans, seed), family_groups(scans)
        assert 0 < held_out.mean() < 0.2
        assert not set(groups[held_out]) & set(groups[~held_out])
        assert "C" not in set(scans["site"][held_out])


def test_pairs_are_one_visit_at_two_sites():
    scans = pd.DataFrame({"participant_id": list("aaabb"), "visit": list("11211"), "site": list("ABBAA")})
    assert paired_rows(scans).tolist() == [[0, 1], [1, 0]]


def test_travelling_subjects_enter_the_validation_loss_if_there_are_any():
    cohort = simulate_study({"A": 20, "B": 20}, n_regions=N_REGIONS, travellers=1).cohort
    assert any("their scans at other sites" in note for note in network().fit(cohort).notes_)
    assert any("by reconstruction and site means" in note for note in trained("gae").notes_)


@pytest.mark.usefixtures("short_paper")
def test_the_best_epoch_is_kept_and_not_the_last(monkeypatch):
    losses, states = iter([3.0, 1.0, 2.0]), []

    def validation_loss(self, model):
        states.append(model.mapper[0].weight.detach().numpy().copy())
        return next(losses)

    monkeypatch.setattr(training.ValidationLoss, "__call__", validation_loss)
    model = network("fae", preset="paper", epochs=3).fit(STUDY)
    assert list(model.tables()["training_curves"]["chosen"]) == [False, True, False]
    assert_array_equal(model.weights_["mapper.0.weight"], states[1])


def test_the_tables_have_a_row_for_each_epoch_and_scan():
    tables = trained("gae").tables()
    curves, embeddings = tables["training_curves"], tables["embeddings"]
    assert list(curves["epoch"]) == list(range(1, 13))
    assert curves["validation_loss"].min() < curves["validation_loss"][0]
    assert list(embeddings["participant_id"]) == list(STUDY.scans["participant_id"])
    assert embeddings["latent_1"].var() >= embeddings["latent_2"].var() > 0
    assert embeddings["held_out"][at(STUDY, "A")].sum() == 3


# Interruptions and failures


class StopAfter(logging.Handler):
    def __init__(self, last):
        super().__init__()
        self.last, self.epochs = last, []

    def emit(self, record):
        if hasattr(record, "progress"):
            self.epochs.append(record.progress[0])
            if record.progress[0] == self.last:
                raise KeyboardInterrupt


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_killed_training_resumes_to_the_same_numbers(device, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, training.logger.name)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    expected = network(epochs=6, device=device).fit(STUDY)
    model = network(epochs=6, device=device, checkpoint_dir=str(tmp_path))
    handler = StopAfter(None)
    monkeypatch.setattr(training.logger, "handlers", [handler])
    for last in (2, 5):
        handler.last = last
        with pytest.raises(KeyboardInterrupt):
            model.fit(STUDY)
    model.fit(STUDY).fit(STUDY)
    assert handler.epochs == [1, 2, 3, 4, 5, 6]
    np.testing.assert_equal(model.weights_, expected.weights_)
    pd.testing.assert_frame_equal(model.tables()["training_curves"], expected.tables()["training_curves"])
    assert str(tmp_path).encode() not in Model(STUDY.atlas, {"sc": model}).files()["model.json"]


def test_fits_that_share_a_folder_do_not_share_checkpoints(tmp_path):
    changed = with_cells(STUDY, "sc", [-1], [-1], 7)
    for cohort, options in [(STUDY, {}), (STUDY, {}), (changed, {}), (STUDY, {"seed": 1})]:
        network(epochs=1, checkpoint_dir=str(tmp_path), **options).fit(cohort)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_damaged_checkpoint_is_trained_again(tmp_path, caplog):
    model = network(epochs=1, checkpoint_dir=str(tmp_path))
    expected = model.fit(STUDY).weights_
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    np.testing.assert_equal(model.fit(STUDY).weights_, expected)
    assert "damaged" in caplog.text


def test_training_leaves_the_callers_random_numbers_alone():
    state = torch.get_rng_state()
    network(epochs=1).fit(STUDY)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rate", [30.0, 1e30])
def test_divergence_is_an_error_and_leaves_no_model(rate, monkeypatch):
    model = network(epochs=1).fit(STUDY)
    monkeypatch.setitem(recipes.DEFAULT, "gae", replace(recipes.DEFAULT["gae"], rate=rate))
    with pytest.raises(TrainingError, match="diverged"):
        model.fit(STUDY)
    with pytest.raises(ValueError, match="not fitted"):
        model.transform(STUDY)


def test_exhausted_memory_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(training, "step", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TrainingError, match="ran out of memory"):
        network().fit(STUDY)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"preset": "fast"}, "default, paper"), ({"epochs": 0}, "at least 1"), ({"device": "tpu"}, "auto, cpu")],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        network(**options).fit(STUDY)


def test_fc_is_refused():
    with pytest.raises(InputError, match="does not work on FC"):
        make_harmonizer("fc", "gae")


# Devices


def test_cuda_is_refused_without_a_gpu(monkeypatch):
    monkeypatch.setattr("bids_connharm.core.device.cuda_problem", lambda: "torch sees no GPU")
    with pytest.raises(InputError, match="sees no GPU"):
        network(device="cuda").fit(STUDY)


@needs_gpu
@pytest.mark.parametrize("method", ["gae", "cae", "fae"])
def test_a_model_trained_on_cuda_agrees_with_the_cpus_and_loads_anywhere(method, tmp_path):
    model = network(method, reference_site="A", epochs=12, device="cuda").fit(STUDY)
    Model(STUDY.atlas, {"sc": model}).save(tmp_path)
    result, expected = model.transform(STUDY).edges["sc"], trained(method).transform(STUDY).edges["sc"]
    assert np.abs(result - expected).mean() < 0.05 * expected.mean()
    assert_array_equal(load_model(tmp_path).transform(STUDY).edges["sc"], result)
