import pytest
from families import check_family
from support import ODD_SIZES, write_checkpoint

SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("qwen2", SLIDING), ("qwen3", {"tie_word_embeddings": True}), ("qwen3", SLIDING | {"attention_bias": True})],
)
def test_matches_transformers(tmp_path, model_type, fields):
    check_family(tmp_path, write_checkpoint(tmp_path, model_type, **ODD_SIZES | fields), boundaries=[8])
