"""Hugging Face models that were loaded from two folders."""

import pytest
import torch
import transformers
from comparing import assert_same_gradients, stacked, unbatched

from parallel_nets import Ensemble

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1}
MODELS = {
    "BertForSequenceClassification": {"intermediate_size": 32},
    "GPT2LMHeadModel": {"use_cache": False, **TOKENS},
    "LlamaForCausalLM": {"intermediate_size": 32, "use_cache": False},
}


def loaded(name, folder):
    kind = getattr(transformers, name)
    for part in "ab":
        kind(kind.config_class(**SIZES, **MODELS[name])).save_pretrained(folder / part)
    return [kind.from_pretrained(folder / part) for part in "ab"]


@pytest.mark.parametrize("ignore", [("name_or_path",), ("config", "name_or_path")])
@pytest.mark.parametrize("name", MODELS)
def test_two_checkpoints_run_as_one(name, ignore, tmp_path):
    models = loaded(name, tmp_path)
    ensemble = Ensemble(models, ignore=ignore)
    ids, mask = torch.randint(2, 50, (3, 7)), torch.ones(3, 7, dtype=torch.long)
    mask[0, 5:] = 0
    actual = ensemble(input_ids=ids, attention_mask=mask)
    lone = [model(input_ids=ids, attention_mask=mask) for model in models]
    assert type(actual) is type(lone[0])
    expected = stacked([output.logits for output in lone])
    torch.testing.assert_close(actual.logits, expected)
    assert_same_gradients(ensemble, models, actual["logits"], expected)
    assert not unbatched(ensemble)
    assert ensemble.member(1).config.name_or_path == str(tmp_path / "b")


def test_the_refusal_gives_an_ignore_that_works(tmp_path):
    models = loaded("BertForSequenceClassification", tmp_path)
    with pytest.raises(ValueError, match=r"name_or_path.*ignore=\('name_or_path',\)"):
        Ensemble(models)


def test_a_cache_in_the_output_is_named(tmp_path):
    ensemble = Ensemble(loaded("GPT2LMHeadModel", tmp_path), ignore=("config", "name_or_path"))
    with pytest.raises(TypeError, match="DynamicCache"):
        ensemble(torch.randint(50, (3, 7)), use_cache=True)
