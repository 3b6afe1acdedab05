"""Rows in `state_dict` under the libraries that save and export models."""

import re
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import nn

import param_store as ps

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PAGE = Path(__file__).parents[3] / "docs" / "param-store" / "checkpoints.md"
IDS = torch.tensor([[3, 10**15, -5], [7, 7, 3]])


class Config(transformers.PretrainedConfig):
    model_type = "stored-ranker"


class Ranker(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        store = ps.connect()
        table = store.table("items", 4, ps.optim.Adam(0.1))
        self.items = ps.Embedding(table, persistent=True)
        self.history = ps.EmbeddingBag(table, persistent=True)
        self.bias = ps.Embedding(store.table("bias", 1, ps.optim.SGD(0.1)), persistent=True)
        self.head = nn.Linear(4, 1)
        self.post_init()

    def forward(self, ids):
        return self.head(self.items(ids) + self.history(ids)[:, None]) + self.bias(ids)


def stepped(model):
    optimizer = ps.StoreOptimizer(model)
    model.train()(IDS).square().sum().backward()
    optimizer.step()
    return model


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def run_examples(*words):
    """Runs the manual's examples that hold these words, and returns their names."""
    blocks = re.findall(r"^```py\w*\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    names = {}
    for word in words:
        (block,) = [block for block in blocks if word in block]
        exec(block, names)
    return names


def load_rows(model, path):
    run_examples("def load_rows")["load_rows"](model, path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_planner_loads_tables_of_any_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planner = run_examples("def make", "class ResizingPlanner")["ResizingPlanner"]
    models = {"empty": Ranker(Config()), "trained": stepped(Ranker(Config()))}
    for name, model in models.items():
        dcp.async_save({"model": model}, checkpoint_id=name).result()
    loaded = Ranker(Config())
    for name in ("trained", "empty", "trained"):
        dcp.load({"model": loaded}, checkpoint_id=name, planner=planner())
        assert_same(loaded, models[name])


@pytest.mark.parametrize("max_shard_size", ["1GB", 100])
def test_the_recipe_loads_a_model_that_makes_its_own_tables(tmp_path, max_shard_size):
    (model := stepped(Ranker(Config()))).save_pretrained(tmp_path, max_shard_size=max_shard_size)
    load_rows(loaded := Ranker.from_pretrained(tmp_path, ignore_mismatched_sizes=True), tmp_path)
    assert_same(stepped(loaded), stepped(model))


def test_the_recipe_loads_a_librarys_model_that_was_converted(tmp_path):
    def converted(bert):
        words = bert.get_input_embeddings()
        bert.set_input_embeddings(ps.Embedding.from_torch(words, ps.connect(), "words"))
        return bert.eval()

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stock = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    tokens = torch.tensor([[3, 19, 0, 7]])
    before, model = stock(tokens).pooler_output, converted(stock)
    assert torch.equal(model(tokens).pooler_output, before)
    model.get_input_embeddings().table.push(IDS, torch.randn(2, 3, 8), lr=1)
    model.save_pretrained(tmp_path)
    load_rows(loaded := converted(transformers.BertModel.from_pretrained(tmp_path)), tmp_path)
    assert_same(loaded, model)
    assert torch.equal(loaded(IDS).pooler_output, model(IDS).pooler_output)


def test_from_pretrained_alone_raises_rather_than_leave_the_rows(tmp_path):
    stepped(Ranker(Config())).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        Ranker.from_pretrained(tmp_path)


def test_accelerate_saves_a_model_with_its_rows(tmp_path):
    Accelerator(cpu=True).save_model(model := stepped(Ranker(Config())), tmp_path)
    (loaded := Ranker(Config())).load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(loaded, model)


@pytest.mark.parametrize("kind", [ps.Embedding, ps.EmbeddingBag])
def test_onnx_points_to_to_torch_whose_layer_it_exports(tmp_path, kind):
    layer = kind(ps.connect().table("items", 4, ps.optim.SGD(0.1)), persistent=True)
    model = stepped(nn.Sequential(layer, nn.Linear(4, 2))).eval()
    expected, file = model(IDS), tmp_path / "model.onnx"
    with pytest.raises(Exception, match=r"layer.to_torch\(ids\)"):
        torch.onnx.export(model, (IDS,), file)
    known = layer.table.ids().sort().values
    model[0], places = layer.to_torch(known), torch.searchsorted(known, IDS)
    torch.onnx.export(model, (places,), file, input_names=["places"])
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {"places": places.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), expected)
