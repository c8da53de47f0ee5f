"""`TorchBatches` under PyTorch's own DataLoader."""

import itertools

import pytest
import torch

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
