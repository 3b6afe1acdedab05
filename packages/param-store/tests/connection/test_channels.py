import pytest

import param_store as ps
from helpers import freeze
from param_store._connection import link


def test_grpc_is_told_to_give_up_and_to_look_names_up_within_the_timeout(cluster, monkeypatch):
    def open_channel(target, options):
        given.update(options)
        return insecure_channel(target, options)

    given, insecure_channel = {}, link.grpc.insecure_channel
    monkeypatch.setattr(link.grpc, "insecure_channel", open_channel)
    ps.connect(cluster.addresses, timeout=7).close()
    assert given["grpc.http2.ping_timeout_ms"] == given["grpc.min_reconnect_backoff_ms"] == 7000
    assert given["grpc.dns_min_time_between_resolutions_ms"] <= 1000


@pytest.mark.slow
def test_a_call_without_a_deadline_notices_a_frozen_shard(serve, tmp_path):
    shard = serve()
    with ps.connect([shard.address], timeout=5) as store:
        freeze(shard)
        with pytest.raises(ConnectionError, match="unreachable"):
            store.save(tmp_path)
