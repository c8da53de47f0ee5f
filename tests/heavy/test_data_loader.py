"""`TorchBatches` under PyTorch's own DataLoader."""

import io
import itertools

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import rlrec


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
@pytest.mark.parametrize("reseeds", [False, True])
def test_each_pass_gives_the_samplers_next_pass(settings, reseeds, tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=20)
    plain, seen = dataset.transitions(8), []
    batches = rlrec.TorchBatches(dataset.transitions(8))
    loader = torch.utils.data.DataLoader(batches, batch_size=None, **settings)
    for _ in range(2 if "multiprocessing_context" in settings else 3):
        if reseeds:
            torch.manual_seed(0)
        found, expected = (
            [batch["observations"].tolist() for batch in itertools.islice(each, 4)]
            for each in (loader, plain)
        )
        assert found == expected and found not in seen
        seen.append(found)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("loader") / "a.h5"
    return rlrec.collect("CartPole-v1", path, episodes=6, task="balance")


def contents(batches):
    return [[batch[key].tolist() for key in ("observations", "goals")] for batch in batches]


def sampler_of(dataset, **options):
    return dataset.transitions(8, goals={"future": 0.5, "random": 0.5}, epochs=1, **options)


@pytest.mark.parametrize(("workers", "serve"), [(0, "memory"), (2, "memory"), (3, "stream")])
@pytest.mark.parametrize("done", [4, None])
def test_a_stateful_data_loader_goes_on_with_the_next_batch(workers, serve, done, dataset):
    def new_loader():
        batches = rlrec.TorchBatches(sampler_of(dataset, serve=serve, memory=3000))
        return StatefulDataLoader(batches, batch_size=None, num_workers=workers)

    plain, loader = sampler_of(dataset), new_loader()
    expected = [contents(plain) for _ in range(4)]
    assert contents(loader) == expected[0] and len(loader) == len(expected[0])
    assert contents(itertools.islice(loader, done)) == expected[1][:done]
    torch.save(loader.state_dict(), saved := io.BytesIO())
    restarted = new_loader()
    restarted.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    if done:
        assert contents(restarted) == expected[1][done:]
    assert [contents(restarted), contents(restarted)] == expected[2:]


def test_a_samplers_own_state_is_right_or_refused_under_a_plain_loader(dataset):
    plain, sampler = sampler_of(dataset), sampler_of(dataset)
    expected, batches = [contents(plain) for _ in range(2)], rlrec.TorchBatches(sampler)
    contents(itertools.islice(torch.utils.data.DataLoader(batches, batch_size=None), 3))
    sampler.load_state_dict(sampler.state_dict())
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
    assert [contents(loader), contents(loader)] == [expected[0][3:], expected[1]]
    with pytest.raises(rlrec.UsageError, match="StatefulDataLoader"):
        sampler.state_dict()


@pytest.mark.parametrize(("workers", "serve"), [(0, "memory"), (2, "stream")])
def test_a_map_style_dataset_serves_pytorchs_samplers(workers, serve, dataset):
    samples = rlrec.TorchSamples(dataset.chunks(1, horizon=3, serve=serve, memory=100))
    assert len(samples) == dataset.steps and samples[-1]["action_mask"].tolist() == [1, 0, 0]
    with pytest.raises(IndexError):
        samples[len(samples)]
    for rank in range(2):
        order = torch.utils.data.DistributedSampler(samples, 2, rank)
        batches = list(torch.utils.data.DataLoader(samples, 16, sampler=order, num_workers=workers))
        found = torch.cat([batch["observations"][:, 0] for batch in batches])
        assert found.tolist() == dataset.column("observations")[list(order)].tolist()
        assert batches[0]["task"] == ["balance"] * 16


def test_a_map_style_datasets_goals_follow_pytorchs_seed(dataset):
    samples = rlrec.TorchSamples(dataset.transitions(1, goals={"random": 1}))

    def goals():
        torch.manual_seed(0)
        return [tuple(samples[0]["goals"].tolist()) for _ in range(9)]

    assert goals() == goals() and len(set(goals())) > 5
    with pytest.raises(rlrec.UsageError, match="own sampler"):
        rlrec.TorchSamples(sampler_of(dataset))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_is_made_anew_for_each_epoch_gives_the_next(workers, dataset):
    plain, sampler = sampler_of(dataset), sampler_of(dataset)
    for _ in range(3):
        loader = torch.utils.data.DataLoader(rlrec.TorchBatches(sampler), None, num_workers=workers)
        assert contents(loader) == contents(plain)
