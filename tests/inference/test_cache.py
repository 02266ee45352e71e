import numpy as np
import pytest

from fungiclef.inference.cache import EmbeddingCache, InferenceCheckpoint

pytestmark = pytest.mark.usefixtures("cache_directory")


def create_features(keys):
    return {"output": np.repeat(np.float16(keys)[:, None], 3, axis=1)}


def write_shard(store, keys):
    store.add(np.array(keys), create_features(keys))
    store.flush()


def test_embedding_cache_returns_entries_of_several_shards_in_key_order():
    write_shard(EmbeddingCache("model", ["output"]), [5, -1])
    write_shard(EmbeddingCache("model", ["output"]), [7, 5, 2])
    cache = EmbeddingCache("model", ["output"])
    assert cache.contains(np.array([2, 3, -1, 8])).tolist() == [True, False, True, False]
    keys = [7, -1, 2, 5, 7]
    np.testing.assert_array_equal(cache.get(np.array(keys))["output"], create_features(keys)["output"])


def test_embedding_cache_ignores_shards_without_a_requested_feature():
    write_shard(EmbeddingCache("model", ["output"]), [1])
    assert not EmbeddingCache("model", ["output", "stage-3"]).contains(np.array([1])).any()


def test_embedding_shard_is_a_structured_array(cache_directory):
    write_shard(EmbeddingCache("model", ["output"]), [1, 2])
    (path,) = (cache_directory / "embeddings" / "model").glob("*.npy")
    assert np.load(path).dtype == np.dtype([("key", np.int64), ("output", np.float16, (3,))])


@pytest.mark.parametrize("size", [0, 150])
@pytest.mark.parametrize("open_store", [lambda: EmbeddingCache("a", ["output"]), lambda: InferenceCheckpoint("a")])
def test_truncated_shard_is_skipped(open_store, size, cache_directory):
    write_shard(open_store(), [1, 2, 3])
    (path,) = cache_directory.rglob("*.np[yz]")
    path.write_bytes(path.read_bytes()[:size])
    write_shard(open_store(), [4])
    assert [keys.tolist() for _, keys, _ in open_store().iter_shards()] == [[4]]
