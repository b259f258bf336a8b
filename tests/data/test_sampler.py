from types import SimpleNamespace

import pytest

from monai_ext.data import ShapeBatchSampler

DATASET = SimpleNamespace(shapes=[(8, 8, 8), (8, 16, 8), (8, 8, 8)] * 5 + [(16, 8, 8)])


@pytest.mark.parametrize("batch_size", [1, 3, 20])
@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_ranks_get_equally_many_batches_of_one_shape_that_cover_the_dataset(ranks, batch_size):
    samplers = [ShapeBatchSampler(DATASET, batch_size, num_replicas=ranks, rank=rank) for rank in range(ranks)]
    assert {len(list(sampler)) for sampler in samplers} == {len(samplers[0])}
    batches = [tuple(batch) for sampler in samplers for batch in sampler]
    assert all(len({DATASET.shapes[i] for i in batch}) == 1 and len(batch) <= batch_size for batch in batches)
    assert sorted(index for batch in set(batches) for index in batch) == list(range(16))
    assert len(batches) - len(set(batches)) < ranks


def test_the_order_follows_the_seed_and_the_epoch():
    def order(seed, epoch):
        sampler = ShapeBatchSampler(DATASET, 2, seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    assert order(0, 1) == order(0, 1)
    assert order(0, 0) != order(0, 1) != order(5, 1)
    assert next(iter(ShapeBatchSampler(DATASET, 3, shuffle=False))) == [0, 2, 3]


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"batch_size": 1, "num_replicas": 2, "rank": 2}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        ShapeBatchSampler(DATASET, **options)
