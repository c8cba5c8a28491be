"""A loaded encoder, a module or a factory as a job's model."""

import copy
import hashlib
import json
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import patchline
from patchline import PatchlineError
from patchline.configs.build import build_job
from patchline.encoders.custom import weights_hash
from patchline.pipelines.extract.models import pin_model
from tests.helpers import jpeg, write_files
from tests.outputs import assert_same, embed, photos, snapshot, stored
from tests.own_models import network
from tests.seeded_models import SMALL, saved, seeded

FACTORY = "tests.own_models:network"


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "in", photos(6, bad_every=5))


def pixels(source, model):
    (batch,) = patchline.Loader(source, patchline.load_processor(model), device="cpu", backend="pillow", batch_size=99)
    return batch.to_hf()["pixel_values"]


def features(output):
    return torch.from_numpy(np.stack(stored(output)[0]["embedding"]))


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 2e-3), ("bfloat16", 3e-2)])
def test_a_module_runs_in_eval_mode_and_is_left_as_it_was(tmp_path, source, tiny_vit, device, dtype, tolerance):
    module = network()
    module(torch.ones(2, 3, 32, 32)).sum().backward()
    module[0].eval()
    before, grad = copy.deepcopy(module), module[0].weight.grad
    report = embed(source, tmp_path / "out", module, {"model.dtype": dtype}, processor=tiny_vit, device=device)
    assert (report.embedded, len(report.rejects)) == (5, 1)
    assert [part.training for part in module.modules()] == [part.training for part in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert module[0].weight.grad is grad
    expected = F.normalize(before.eval()(pixels(source, tiny_vit)))
    torch.testing.assert_close(features(tmp_path / "out"), expected, atol=tolerance, rtol=0)


def test_what_a_module_does_on_entering_eval_mode_is_undone(tmp_path, source, tiny_vit):
    class Merging(Returning):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    module = nn.Sequential(network(), Merging(lambda x: x), Merging(lambda x: x).eval())
    embed(source, tmp_path / "out", module, processor=tiny_vit)
    assert [(part.training, part.is_merged) for part in module[1:]] == [(True, False), (False, True)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_runs_and_a_module_without_an_eval_mode_is_refused(tmp_path, source, tiny_vit):
    inputs = pixels(source, tiny_vit)
    torch.jit.save(torch.jit.script(network()), tmp_path / "model.pt")
    traced = torch.jit.trace(network().eval(), inputs)
    for name, module in {"traced": traced, "loaded": torch.jit.load(tmp_path / "model.pt")}.items():
        embed(source, tmp_path / name, module, processor=tiny_vit)
        torch.testing.assert_close(features(tmp_path / name), F.normalize(network().eval()(inputs)))
    around_exported = nn.Sequential(torch.export.export(network().eval(), (inputs,)).module())
    for module in (torch.jit.freeze(traced), around_exported):
        with pytest.raises(PatchlineError, match="has no eval mode"):
            embed(source, tmp_path / "out", module, processor=tiny_vit)
    assert around_exported.training


def test_features_that_a_forward_hook_collects_are_each_images_own(tmp_path, source, tiny_vit):
    inner, seen = network().eval(), {}
    inner[3].register_forward_hook(lambda module, inputs, output: seen.update(flat=output))
    module = nn.Sequential(inner, Returning(lambda x: seen["flat"]))
    embed(source, tmp_path / "out", (module, patchline.load_processor(tiny_vit)), {"features.normalize": False})
    torch.testing.assert_close(features(tmp_path / "out"), inner[:4](pixels(source, tiny_vit)))


def test_an_output_knows_a_module_by_its_weights(tmp_path, source, tiny_vit):
    out = tmp_path / "out"
    embed(source, out, network(), processor=tiny_vit)
    write_files(source, photos(2, start=6))
    assert embed(source, out, FACTORY, {"model.processor_from": tiny_vit, "model.trust_remote_code": True}).written == 2
    before = snapshot(out)
    trained, wider = network(), nn.Sequential(network(), Returning(lambda x: x.repeat(1, 2)))
    trained[1].running_mean[0] += 1e-6
    for module, message in [(trained, "holds other features"), (wider, r"features\.dim is 5 there and 10 here")]:
        with pytest.raises(PatchlineError, match=message):
            embed(source, out, module, processor=tiny_vit)
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, r"returned \[2, 3, 32, 32\] for a batch of 2, but must return a tensor \[2, dim\]"),
        (lambda x: x.mean((0, 2)), r"returned \[3, 32\] for a batch of 2"),
        (lambda x: x.mean((2, 3)).squeeze(), r"returned \[3\] for a batch of 1"),
        (lambda x: (x, x), "returned a tuple"),
        (lambda x: {"maps": x}, r"returned the keys \['maps'\]"),
        (lambda x: {"logits": x.mean((2, 3))}, r"set features\.pooling=logits"),
        (lambda x: x.view(7, -1), "does not run on its processor's output"),
        (lambda x: x[:, 0, 0, :1], r"features\.normalize=false"),
    ],
)
def test_a_wrong_shape_is_refused_before_anything_is_written(tmp_path, source, tiny_vit, function, message):
    module = Returning(function)
    with pytest.raises(PatchlineError, match=message):
        embed(source, tmp_path / "out", module, processor=tiny_vit)
    assert module.training
    assert not (tmp_path / "out").exists()


def test_mistakes_in_giving_a_model(tmp_path, source, tiny_vit, vit):
    encoder = patchline.load_encoder(tiny_vit, device="cpu")
    for model, settings, processor, message in [
        (network(), {}, None, "needs a processor"),
        (network(), {"features.layer": -2}, tiny_vit, "cannot look inside"),
        (network(), {"processor.size": 8}, encoder.processor, "already loaded"),
        (network(), {"model": tiny_vit}, tiny_vit, "give only one"),
        (network().to("meta"), {}, tiny_vit, "cannot be read"),
        (network, {}, None, "must be a Hub id, a folder, an encoder"),
        (network, {}, tiny_vit, "the model is <function network"),
        ("tests.own_models.network", {"model.processor_from": tiny_vit}, None, "package.module:factory"),
        (tiny_vit, {}, vit, "processor is for a module"),
        (encoder, {"features.pooling": "mean"}, None, "another pooling"),
        (encoder, {"model.dtype": "float16"}, None, "another dtype"),
        (encoder, {}, vit, "another processor"),
        ("tests.own_models:absent", {"model.trust_remote_code": True}, None, "cannot be imported.*absent"),
    ]:
        with pytest.raises(PatchlineError, match=message):
            embed(source, tmp_path / "out", model, settings, processor=processor)
    assert not (tmp_path / "out").exists()


def test_a_loaded_encoder_gives_what_its_name_gives_and_searches_either_output(tmp_path, source, tiny_vit, device):
    encoder = patchline.load_encoder(tiny_vit, device=device, pooling="mean")
    embed(source, tmp_path / "loaded", encoder, device=device)
    embed(source, tmp_path / "named", tiny_vit, {"features.pooling": "mean"}, device=device)
    assert_same(tmp_path / "loaded", tmp_path / "named")
    other_pooling = patchline.load_encoder(tiny_vit, device=device)
    other_model = saved(tmp_path / "other", seeded("ViTModel", **SMALL, image_size=32, patch_size=8), "ViT", size=32)
    other_weights = patchline.load_encoder(other_model, device=device, pooling="mean")
    for output in (tmp_path / "loaded", tmp_path / "named"):
        for model in (encoder, tiny_vit):
            (match,) = patchline.search(output, image=source / "003.jpg", model=model, top=1, device=device)
            assert (match.id, match.score) == ("003.jpg", pytest.approx(1, abs=1e-3))
        for model, message in [(other_pooling, "pooling"), (other_weights, r"the output was made with \S+ \(sha256")]:
            with pytest.raises(PatchlineError, match=message):
                patchline.search(output, image=jpeg(), model=model)
    with pytest.raises(PatchlineError, match="loaded in Python"):
        embed(source, tmp_path / "named", encoder, device=device)


def test_logits_come_with_their_top_label(tmp_path, source, tiny_vit):
    names = {0: "cat", 1: "dog", 2: "kite"}
    classifier = seeded("ViTForImageClassification", **SMALL, image_size=32, id2label=names)
    inputs = pixels(source, tiny_vit)
    for name, module, logits, labels in [
        ("transformers", classifier, classifier(inputs).logits, names),
        ("plain", network(), network().eval()(inputs), "01234"),
    ]:
        embed(source, tmp_path / name, module, {"features.pooling": "logits"}, processor=tiny_vit)
        torch.testing.assert_close(features(tmp_path / name), logits)
        assert list(stored(tmp_path / name)[0]["top_label"]) == [labels[index] for index in logits.argmax(1).tolist()]


def test_a_factory_runs_only_with_trust_and_works_in_every_command(run, tmp_path, source, tiny_vit, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_models", raising=False)
    job = f"source: in\noutput: out\nmodel:\n  name: my_models:network\n  processor_from: {tiny_vit}\n"
    settings = "loader:\n  backend: pillow\nrun:\n  device: cpu\n"
    write_files(tmp_path, {"job.yaml": job + settings, "my_models.py": "from tests.own_models import network"})
    status, _, errors = run("run", "job.yaml")
    assert (status, "model.trust_remote_code=true" in errors, "my_models" in sys.modules) == (2, True, False)
    trust = "--set", "model.trust_remote_code=true"
    assert json.loads(run("run", "job.yaml", *trust, "--dry-run", "--json")[1])["features"] == "model, 5 x float32"
    assert run("run", "job.yaml", *trust)[0] == 0
    torch.testing.assert_close(features("out"), F.normalize(network().eval()(pixels(source, tiny_vit))))
    assert json.loads(run("info", "out", "--json")[1])["model"] == "my_models:network"
    assert "name its factory" in run("search", "out", "--image", "in/002.jpg")[2]
    found = run("search", "out", "--image", "in/002.jpg", "--top", 1, "--model", "my_models:network", "--device", "cpu")
    assert found[1].split() == ["1.0000", "002.jpg"]
    named = "--set", f"model.processor_from={tiny_vit}", "--set", "loader.backend=pillow"
    status, printed, _ = run("verify", "in", "--model", "my_models:network", *named)
    assert (status, "cosine" in printed) == (0, False)
    assert patchline.Loader.from_config("job.yaml").processor == patchline.load_processor(tiny_vit)


@pytest.mark.parametrize("kind", ["module", "adapter", "packed"])
def test_compiling_gives_the_same_features_and_leaves_the_model_eager(tmp_path, source, tiny_vit, monkeypatch, kind):
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda x: compile_(x, backend=lambda graph, _: graphs.append(1) or graph))
    model = network(), tiny_vit
    if kind != "module":
        config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[8], depths=[1])
        folder = saved(tmp_path / "model", transformers.ConvNextModel(config), "ViT", size=32)
        model = patchline.load_encoder(folder if kind == "adapter" else tiny_vit, device="cpu")
    embed(source, tmp_path / "compiled", model, {"model.compile": True, "loader.batch_size": 1})
    assert bool(graphs) == (kind != "packed")
    torch.compiler.reset()
    graphs.clear()
    embed(source, tmp_path / "eager", model)
    assert not graphs
    assert_same(tmp_path / "compiled", tmp_path / "eager")


def test_a_worker_refuses_a_factory_whose_weights_differ_from_call_to_call(tiny_vit):
    config = {"name": "tests.own_models:unseeded", "processor_from": tiny_vit, "trust_remote_code": True}
    sent = pin_model(build_job({"model": config})).for_another_process()
    with pytest.raises(PatchlineError, match="gave a worker other weights"), sent.loaded(torch.device("cpu")):
        pass


def test_the_recipe_of_the_hash_is_the_one_that_outputs_hold():
    module = nn.Linear(2, 1).to(torch.bfloat16)
    module.load_state_dict({"weight": torch.tensor([[1.0, -2.0]]), "bias": torch.tensor([0.5])})
    expected = hashlib.sha256(b"bfloat16 [1, 2]\x80\x3f\x00\xc0bfloat16 [1]\x00\x3f").hexdigest()[:32]
    assert weights_hash(module) == weights_hash(nn.Sequential(module)) == f"sha256:{expected}"


def test_the_hash_covers_layers_in_a_plain_list():
    first, second = nn.Identity(), nn.Identity()
    first.layers, second.layers = [nn.Linear(2, 2)], [nn.Linear(2, 2)]
    assert weights_hash(first) != weights_hash(second)


def test_the_hash_covers_buffers_that_are_not_persistent():
    first, second = nn.Identity(), nn.Identity()
    first.register_buffer("mean", torch.zeros(3), persistent=False)
    second.register_buffer("mean", torch.ones(3), persistent=False)
    assert weights_hash(nn.Sequential(first)) != weights_hash(nn.Sequential(second))


def test_an_output_keeps_to_one_set_of_labels(tmp_path, source, tiny_vit):
    module = Returning(lambda x: x.mean((2, 3)))

    def classify(labels, **settings):
        module.labels = labels
        return embed(source, tmp_path / "out", (module, tiny_vit), {"features.pooling": "logits"} | settings)

    classify(["red", "green", "blue"], **{"run.limit": 2})
    with pytest.raises(PatchlineError, match="the hash of the labels"):
        classify(["r", "g", "b"])
    with pytest.raises(PatchlineError, match="numbered from 0"):
        classify({1: "red", 2: "green", 3: "blue"})
    classify({"2": "blue", "1": "green", "0": "red"})
    winners = module(pixels(source, tiny_vit)).argmax(1)
    assert list(stored(tmp_path / "out")[0]["top_label"]) == [("red", "green", "blue")[index] for index in winners]


def test_a_checkpoints_logits_and_layers_by_name(tmp_path, source, device):
    classifier = seeded("ViTForImageClassification", **SMALL, image_size=32, id2label=dict(enumerate("abc")))
    folder = saved(tmp_path / "model", classifier, "ViT", size=32)
    expected = classifier(pixels(source, folder), output_hidden_states=True)
    exact = {"model.dtype": "float32", "features.normalize": False}
    embed(source, tmp_path / "logits", folder, exact | {"features.pooling": "logits"}, device=device)
    torch.testing.assert_close(features(tmp_path / "logits"), expected.logits, atol=1e-2, rtol=0)
    assert list(stored(tmp_path / "logits")[0]["top_label"]) == ["abc"[index] for index in expected.logits.argmax(1)]
    layer = exact | {"features.pooling": "cls", "features.layer": -2}
    with warnings.catch_warnings(action="ignore"):  # It says that the classifier is not used.
        embed(source, tmp_path / "layer", folder, layer, device=device)
    torch.testing.assert_close(features(tmp_path / "layer"), expected.hidden_states[-2][:, 0], atol=1e-2, rtol=0)
    with pytest.raises(PatchlineError, match=r"features\.layer is -2 there and -1 here"):
        embed(source, tmp_path / "layer", folder, layer | {"features.layer": -1}, device=device)
