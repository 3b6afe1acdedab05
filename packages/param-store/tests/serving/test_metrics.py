"""What Prometheus reads from a shard."""

import contextlib
import http.client
import time

from prometheus_client.parser import text_string_to_metric_families

import param_store as ps
from helpers import channel_to


def scraper(shard):
    address = shard.process.stdout.readline().split()[-1]

    def scrape():
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {key(sample): sample.value for family in families for sample in family.samples}

    def key(sample):
        labels = (value for _, value in sorted(sample.labels.items()))
        return sample.name.removeprefix("param_store_"), *labels

    return scrape


def test_latency_by_operation(serve, tmp_path):
    shard = serve("--metrics-port=0")
    began = time.monotonic()
    with ps.connect([shard.address]) as store:
        table = store.table("t", 4)
        for _ in range(3):
            table.pull([1, 2])
        store.save(tmp_path)
    with channel_to(shard.address) as channel:
        for _ in range(2):
            channel.unary_unary("/proto.Pserver/pull_dense_parameters")(b"")
    found = scraper(shard)()
    for operation, count in {"pull": 3, "change": 1, "pull_dense_parameters": 2}.items():
        assert found["call_seconds_count", operation] == count
        assert found["call_seconds_bucket", "50.0", operation] == count
        assert 0 < found["call_seconds_sum", operation] < time.monotonic() - began
    assert found["call_seconds_count", "dump"] == 1
    assert ("last_save_age_seconds",) not in found


def test_memory_follows_the_rows(serve):
    shard = serve("--metrics-port=0")
    scrape = scraper(shard)
    with ps.connect([shard.address]) as store:
        store.table("t", 64, ps.optim.Adam()).pull(range(1000))
    assert scrape()["table_bytes", "t"] == 1000 * (8 + 8 + 3 * 64 * 4)


def test_the_age_of_the_last_save_grows_until_the_next(serve, tmp_path):
    shard = serve("--metrics-port=0", f"--directory={tmp_path}")
    scrape = scraper(shard)
    with ps.connect([shard.address]) as store:
        store.table("t", 1).push([1], [[1]])
        first = scrape()
        time.sleep(0.05)
        assert scrape()["last_save_age_seconds",] >= first["last_save_age_seconds",] + 0.05
        began = time.time()
        store.checkpoint("now")
        last = scrape()
    assert last["last_save_age_seconds",] <= time.time() - began
    assert (first["unsaved_changes",], last["unsaved_changes",]) == (2, 0)
