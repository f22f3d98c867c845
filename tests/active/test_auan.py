import math

import pytest
import torch
import torch.nn.functional as F

from uota_fast.active import experiment
from uota_fast.active.auan import Target, learning_rate
from uota_fast.active.auan_loss import UNLABELLED, AuanLoss, Batch, curriculum
from uota_fast.active.learning import Labelled, learn
from uota_fast.model.taught import Prototypes, Taught
from uota_fast.model.transfer import TransferNetwork
from uota_fast.model.verdict import UNKNOWN, Verdict


@pytest.fixture
def narrow(monkeypatch):
    """A small discriminator, which takes most of the time."""
    monkeypatch.setattr("uota_fast.model.transfer.HIDDEN", 64)


def verdict_of(label):
    return Verdict(label, torch.ones(len(label)), torch.ones(len(label)))


def test_the_papers_schedules():
    assert [learning_rate(0), learning_rate(1)] == pytest.approx([0.01, 0.01 / 11**0.75])
    assert [curriculum(0), curriculum(0.5), curriculum(1)] == pytest.approx([1.2, 1.1, 1.0])


def small_problem(monkeypatch, curricula=True):
    monkeypatch.setattr("uota_fast.model.transfer.LEAST_OUTPUTS", 3)
    torch.manual_seed(0)
    network, target = TransferNetwork(6, 3).eval(), F.normalize(torch.randn(8, 6), dim=1)
    prototypes = Prototypes.of(torch.randn(6, 4), torch.randn(5, 4), torch.arange(5), torch.ones(5, dtype=torch.bool))
    loss = AuanLoss(network, prototypes, target, curricula)
    loss.present[[0, 3, 4]] = True
    source = F.normalize(torch.randn(6, 6), dim=1)
    unlabelled = torch.full((6,), UNLABELLED)
    batch = Batch(
        source, torch.arange(6) % 3, target[:6], torch.arange(6), unlabelled, target[6:], torch.tensor([0, 4])
    )
    return loss, batch


def test_the_losses_follow_their_equations(monkeypatch):
    loss, batch = small_problem(monkeypatch)
    (p_source, w_source), (p, w), (p_labelled, _) = map(loss.network, (batch.source, batch.target, batch.labelled))
    d_source, d_target = w_source - p_source.amax(1), w - p.amax(1)
    aligned = w >= 1.2
    assert 0 < aligned.sum() < len(aligned)
    weight = 0.95 / 3 + 0.05 * p[aligned].sum(0) / 6
    weight = (weight / weight.max())[batch.source_labels]
    entropy = torch.special.entr
    projected = F.normalize(torch.cat([batch.target, batch.labelled]) @ loss.prototypes.bottleneck, dim=1)
    to_prototypes = projected @ F.normalize(loss.prototypes.vectors[[0, 3, 4]], dim=1).T / 0.05
    to_others = (projected @ projected.T / 0.05).fill_diagonal_(-math.inf)
    expected = {
        "classify": -p_source[range(6), batch.source_labels].log().mean() - p_labelled[0, 0].log(),
        "adversarial": -(weight * d_source.log()).mean() - (1 - d_target[aligned]).log().sum() / 6,
        "diverse": -entropy(p[~aligned]).sum() / 6 - entropy(p_labelled[1]).sum(),
        "prototype": F.cross_entropy(to_prototypes[6:], torch.tensor([0, 2])),
        "clustering": 0.01 * entropy(torch.cat([to_others, to_prototypes], 1)[:6].softmax(1)).sum(1).mean(),
    }
    torch.testing.assert_close(loss(batch, 0.0), expected)


def test_the_bottleneck_gets_the_discriminators_gradient_reversed(monkeypatch):
    loss, batch = small_problem(monkeypatch, curricula=False)
    losses, network = loss(batch, 0.5), loss.network
    assert "diverse" not in losses
    logits = network.discriminator(network.hidden(torch.cat([batch.source, batch.target])))[:, 0]
    plain = 2 * F.binary_cross_entropy_with_logits(logits, (torch.arange(12) < 6).float())
    weights = [network.bottleneck.weight, network.discriminator[0].weight]
    ours, theirs = torch.autograd.grad(losses["adversarial"], weights), torch.autograd.grad(plain, weights)
    torch.testing.assert_close(ours, (-(2 / (1 + math.exp(-5)) - 1) * theirs[0], theirs[1]))


@pytest.mark.parametrize("source_classes", [[0, 1], [0, 1, 2, 3, 10, 11]])
def test_learns_shared_new_and_unknown_things_by_its_inference_rule(blobs, narrow, source_classes):
    source = Labelled(*blobs(source_classes, domain=1))
    embeddings, kind = blobs(range(8), seed=1)
    truth = kind.where(kind < 7, UNKNOWN)
    head = kind.where(kind < 5, UNKNOWN)  # so the run has classes that the source lacks
    rows = torch.tensor([150, 180, 210])
    state = torch.get_rng_state()
    taught = learn(embeddings, head, rows, truth[rows], seed=0, source=source)
    assert torch.get_rng_state().equal(state)

    rebuilt = Taught(**taught.config)
    rebuilt.load_state_dict(taught.state_dict())
    unseen, _ = blobs(range(8), seed=2)
    label = rebuilt(unseen, verdict_of(head)).label
    assert (label == truth).float().mean() > 0.97
    probabilities, transfer = rebuilt.network(F.normalize(unseen - rebuilt.mean, dim=1))
    assert torch.isin(label, source.labels).equal(transfer > 1)
    assert label[transfer > 1].equal(torch.tensor(source_classes)[probabilities.argmax(1)][transfer > 1])


def test_sharing_a_warm_up_changes_nothing(blobs, narrow):
    source, oracle = Labelled(*blobs(range(5), domain=1)), Labelled(*blobs([0, 1, 2, 6, 7, 8], seed=1))

    def rows(*variants):
        plan = experiment.Plan(variants, share=0.05, rounds=2, steps=60)
        return list(experiment.simulate(source, oracle, Target.of(oracle.embeddings), plan, 0))

    alone = rows("cntge")
    assert rows("random", "no-curricula", "cntge")[-3:] == alone
    assert [row["answers"] for row in alone] == [0, 4, 9]
    assert [alone[0]["new_classes_found"], alone[-1]["new_classes_found"]] == [0, 100]
    assert alone[0]["accuracy"] <= 50
    assert min(alone[-1][name] for name in ("accuracy", "accuracy_unasked", "accuracy_knn", "h_score")) > 90


def test_the_experiment_command(uota, shapes, tiny_model, tmp_path, narrow, rows):
    names = [name.replace(" ", "_") for name in experiment.SHARED] + [f"thing_{index:02}" for index in range(13)]
    pictures = sorted(shapes.rglob("*.*"))
    for domain in ("amazon", "webcam"):
        for index, picture in enumerate(pictures[:46]):
            (folder := tmp_path / "office" / domain / names[index // 2]).mkdir(parents=True, exist_ok=True)
            (folder / f"{index}{picture.suffix}").write_bytes(picture.read_bytes())
    options = ["--model", tiny_model, "--steps", 10, "--rounds", 2, "--seeds", 1, "--labelled", 0.25]
    output = uota("auan", tmp_path / "office", "--out", tmp_path / "out", *options).stdout
    assert "25% of the target labelled" in output
    assert "81.18" in output
    (table,), (curves,) = (tmp_path.glob(f"out/*.{suffix}") for suffix in ("csv", "svg"))
    last = [row for row in rows(table) if row["round"] == "2"]
    assert [row["variant"] for row in last] == 2 * list(experiment.VARIANTS)
    assert {row["answers"] for row in last} == {"6"}  # of 10 shared and 3 new classes, two images each
    assert "no-curricula" in curves.read_text()
    assert "two domains" in uota("auan", tmp_path / "office" / "amazon", code=1).output
