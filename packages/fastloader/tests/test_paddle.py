"""The behaviour that Paddle's loader tests describe, with bit-equal batches and equal losses."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastloader import DataLoader, DistributedBatchSampler
from helpers import assert_same

EPOCHS, BATCH, PIXELS, SAMPLES, CLASSES = 3, 8, 32, 100, 10


def draw():
    image = np.random.random([PIXELS]).astype("float32")
    return image, np.random.randint(0, CLASSES - 1, (1,)).astype("int64")


class Samples:
    """Not a torch Dataset: only `__len__` and `__getitem__`."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        np.random.seed(index)
        return draw()


class Batches:
    def __len__(self):
        return SAMPLES // BATCH

    def __getitem__(self, index):
        np.random.seed(index)
        return tuple(
            np.stack(column) for column in zip(*[draw() for _ in range(BATCH)], strict=True)
        )


def collate_samples(samples):
    assert isinstance(samples[0][0], np.ndarray)
    return [torch.tensor(np.stack(column)) for column in zip(*samples, strict=True)]


def collate_batch(batch):
    return [torch.tensor(field) for field in batch]


def train(passes):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(PIXELS, 20), torch.nn.Tanh(), torch.nn.Linear(20, CLASSES)
    )
    batches, losses = [], []
    for _ in range(EPOCHS):
        for images, labels in passes():
            loss = torch.nn.functional.cross_entropy(model(images), labels[:, 0])
            model.zero_grad()
            loss.backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
            batches.append([images, labels])
            losses.append(loss.item())
    return batches, losses


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("prebatched", [False, True])
@pytest.mark.slow
def test_matrix(prebatched, persistent, custom, shared, workers):
    dataset, size = (Batches(), None) if prebatched else (Samples(), BATCH)
    loader = DataLoader(
        dataset,
        batch_size=size,
        drop_last=True,
        num_workers=workers,
        persistent_workers=persistent,
        collate_fn=(collate_batch if prebatched else collate_samples) if custom else None,
        use_shared_memory=shared,
    )
    stock = torch.utils.data.DataLoader(dataset, batch_size=size, drop_last=not prebatched)
    batches, losses = train(loader)
    want_batches, want_losses = train(stock.__iter__)
    assert len(loader) == 12
    assert len(losses) == 36
    assert_same(batches, want_batches)
    assert losses == want_losses


@pytest.mark.parametrize("places", ["meta", ["meta"], torch.device("meta")])
def test_places_names_the_device(places):
    assert next(DataLoader(Samples(), places=places, return_list=True)())[0].is_meta


def test_feed_list_names_the_fields():
    feed_list = ["image", SimpleNamespace(name="label")]
    images, labels = next(DataLoader(Samples(), 4, feed_list=feed_list)())
    named = next(DataLoader(Samples(), 4, feed_list=feed_list, return_list=False)())
    assert_same(named, {"image": images, "label": labels})
    with pytest.raises(ValueError, match="feed_list names 1 fields, but a batch has 2"):
        next(DataLoader(Samples(), feed_list=["image"])())


def test_distributed_batch_sampler_deals_blocks_and_wraps_round():
    ranks = [DistributedBatchSampler(range(11), 4, 2, rank) for rank in (0, 1)]
    assert [list(r) for r in ranks] == [[[0, 1, 2, 3], [8, 9]], [[4, 5, 6, 7], [10, 0]]]
    assert [len(r) for r in ranks] == [2, 2]
    dropping = DistributedBatchSampler(range(11), 4, 2, 1, drop_last=True)
    assert (list(dropping), len(dropping)) == ([[4, 5, 6, 7]], 1)
    assert list(DistributedBatchSampler(range(1), 2, 3, 2)) == [[0]]
    assert list(DistributedBatchSampler(range(3), 2)) == [[0, 1], [2]]


def test_distributed_batch_sampler_shuffles_by_epoch():
    samplers = [DistributedBatchSampler(range(20), 3, 2, rank, shuffle=True) for rank in (0, 1)]
    loaders = [DataLoader(range(20), batch_sampler=s, num_workers=2) for s in samplers]
    first, second = ([torch.cat(list(each)).tolist() for each in loaders] for _ in range(2))
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1]) == list(range(20))
    assert first != second
    loaders[0].set_epoch(0)
    assert torch.cat(list(loaders[0])).tolist() == first[0]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((0,), ValueError), ((1.5,), TypeError), ((2, 2, 2), ValueError), ((2, 0), ValueError)],
)
def test_distributed_batch_sampler_refuses_bad_arguments(arguments, error):
    with pytest.raises(error, match="must be"):
        DistributedBatchSampler(range(4), *arguments)


def test_a_rank_beyond_the_replicas_names_them():
    with pytest.raises(ValueError, match="rank must be below num_replicas=1, got 1"):
        DistributedBatchSampler(range(4), 2, rank=1)
