"""What another client's changes, and copies of a store, mean for this one."""

import copy
import pickle

import pytest
import torch

import param_store as ps


@pytest.mark.parametrize("is_replaced", [True, False])
def test_scheduled_options_reach_only_the_optimizer_they_were_meant_for(
    remote, new_client, is_replaced
):
    layer = ps.Embedding(remote.table("t", 2, ps.optim.Adam(1.0), "zeros"))
    optimizer = ps.StoreOptimizer(layer)
    optimizer.param_groups[0]["lr"] = 0.5
    layer(ids := torch.arange(9)).sum().backward()
    other = new_client().table("t")
    other.configure(**{"optimizer": ps.optim.SGD(0.01)} if is_replaced else {"max_rows": 99})
    optimizer.step()
    torch.testing.assert_close(other.pull(ids), torch.full((9, 2), -0.01 if is_replaced else -0.5))


def test_a_store_is_shared_by_copies_and_refuses_pickling(store):
    assert copy.deepcopy({"store": store})["store"] is store
    copy.copy(store).table("t", 1)
    assert list(store.stats()) == ["t"]
    with pytest.raises(TypeError, match=r"a Store cannot be pickled; .* store\.save"):
        pickle.dumps(store)
