"""Hugging Face models give the logits that `transformers` gives when it loads them itself."""

import runpy
from pathlib import Path

import pytest
import torch

import shardwright as sw
from interop.files import write
from support.twins import assert_close, assert_equal

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "distilgpt2.py")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def run_example(folder, ids):
    model, report = runpy.run_path(EXAMPLE)["load"](folder)
    with torch.no_grad():
        return model(ids).logits, report.bytes_read


def test_distilgpt2_on_two_ranks(transformers, pool):
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        folder = runpy.run_path(EXAMPLE)["download"]()
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
    # With the ids on both sides of the cut in the vocabulary.
    ids = torch.tensor([[464, 1266, 835, 0, 25128, 25129, 50256, 284]])
    size = sum(parameter.nbytes for parameter in whole.parameters())
    for logits, bytes_read in pool.run(2, run_example, folder, ids):
        assert_close(logits, whole(ids).logits)
        assert 0.5 * size < bytes_read < 0.51 * size


@pytest.mark.parametrize("saved", ["GPT2LMHeadModel", "GPT2Model"])
@pytest.mark.parametrize("loaded", ["GPT2LMHeadModel", "GPT2Model"])
def test_a_base_model_and_one_with_a_head_load_each_other(transformers, saved, loaded, tmp_path):
    config = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    getattr(transformers, saved)(config).save_pretrained(tmp_path, max_shard_size=1500)
    assert (tmp_path / "model.safetensors.index.json").exists()
    with torch.device("meta"):
        module = getattr(transformers, loaded)(config)
    # As sharding does, this unties the head from the embedding.
    module.get_input_embeddings().weight = torch.nn.Parameter(torch.zeros(11, 8))
    sw.load_safetensors(module, tmp_path)
    assert_equal(module.state_dict(), type(module).from_pretrained(tmp_path).state_dict())


@pytest.mark.ranks(1)
def test_berts_old_names(tmp_path):
    module, gamma, beta = (
        torch.nn.ModuleDict({"LayerNorm": torch.nn.LayerNorm(3)}),
        *torch.eye(3)[:2],
    )
    path = write({"LayerNorm.gamma": gamma.clone(), "LayerNorm.beta": beta.clone()}, tmp_path / "w")
    sw.load_safetensors(module, path)
    assert_equal(list(module.parameters()), [gamma, beta])
