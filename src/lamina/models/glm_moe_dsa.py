"""GLM-5: DeepSeek-V3.2, in which some layers reuse the choice of the last indexer before them."""

from lamina.errors import CheckpointError, UnsupportedModelError, UsageError
from lamina.layers.sparse_mla import TokenIndexer
from lamina.layers.weights import Weights
from lamina.models.base import Decoder
from lamina.models.deepseek_v32 import DeepSeekV32


class GlmMoeDsa(DeepSeekV32):
    interleaves_indexer_rope = True

    def build(self, weights: Weights) -> Decoder:
        if not getattr(self.config, "indexer_rope_interleave", True):
            raise UnsupportedModelError("indexer_rope_interleave=false")
        model = super().build(weights)
        model.layers_share_results = "shared" in self.config.indexer_types
        return model

    def indexer(self, weights: Weights, index: int) -> TokenIndexer | None:
        types = self.config.indexer_types
        if types[index] != "shared":
            return super().indexer(weights, index)
        chooser = max((earlier for earlier in range(index) if types[earlier] != "shared"), default=None)
        if chooser is None:
            raise CheckpointError("the config's indexer_types start with a shared layer, which has nothing to reuse")
        if not weights.builds_before(chooser, index):
            raise UsageError(f"layer {index} attends to the tokens that layer {chooser} picks; list that one before it")
        return None


FAMILY = GlmMoeDsa
