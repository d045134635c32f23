import pytest

from lamina.distributed.sharding import Shard


@pytest.mark.parametrize("width", [2880, 1856, 704], ids=["gpt-oss", "Nemotron 3 Nano", "Gemma 4"])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_published_experts_are_cut_between_their_groups(width, ranks):
    parts = [Shard(rank, ranks).split_mlp(width) for rank in range(ranks)]
    assert [feature for part in parts for feature in part] == list(range(width))
    assert all(part.start % 32 == 0 for part in parts)
    assert max(map(len, parts)) <= 1.11 * width / ranks
