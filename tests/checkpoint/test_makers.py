"""Checkpoints that llama.cpp, auto-round and ModelOpt wrote. fixtures/makers/write.py says how."""

import shutil

import pytest
from families import edit_config
from quantized import MAKERS
from safetensors.torch import load_file
from support import EXACT, FIXTURE_TOKENS, MODES, TOLERANCE, formats_of, relative_error

import lamina
from lamina.checkpoint.gguf.config import ARCHITECTURES
from lamina.checkpoint.gguf.files import open_file

LOGITS = load_file(MAKERS / "logits.safetensors")
SCHEMES = {"gptq-8": "int8", "modelopt-fp8": "fp8", "modelopt-nvfp4": "nvfp4"}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LOGITS)
def test_the_logits_are_those_of_transformers(name, mode, caplog):
    engine = lamina.load(MAKERS / name, mode=mode, **EXACT)
    assert relative_error(engine.logits(FIXTURE_TOKENS), LOGITS[name]) < TOLERANCE
    assert not [record for record in caplog.records if record.name == "lamina"]
    if not name.endswith(".gguf"):
        assert formats_of(engine)["model.layers.0.mlp.down_proj"] == SCHEMES.get(name, "int4")


@pytest.mark.parametrize("name", LOGITS)
def test_random_weights_have_the_formats_and_the_size_of_the_real_ones(name):
    real, random = (lamina.load(MAKERS / name, weights=kind, dtype="float16") for kind in ("real", "random"))
    assert formats_of(random) == formats_of(real)
    assert random.stats.weight_bytes == pytest.approx(real.stats.weight_bytes, rel=0.02)  # A row may be one group.
    assert 0.2 < random.logits(FIXTURE_TOKENS).std() < 5


def test_every_architecture_has_a_file():
    written = {open_file(str(path)).metadata["general.architecture"] for path in MAKERS.glob("*.gguf")}
    assert written == ARCHITECTURES.keys() - {"mistral3", "nemotron_h"}  # read as llama and nemotron_h_moe are


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4"])
def test_modelopts_own_config_file_is_enough(tmp_path, name):
    folder = shutil.copytree(MAKERS / name, tmp_path / name)
    edit_config(folder, remove=["quantization_config"])
    assert relative_error(lamina.load(folder, **EXACT).logits(FIXTURE_TOKENS), LOGITS[name]) < TOLERANCE
    assert formats_of(lamina.load(folder, weights="random"))["model.layers.0.mlp.up_proj"] == SCHEMES[name]
