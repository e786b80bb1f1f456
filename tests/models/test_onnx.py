"""Imports of ONNX files, whose graphs are linear in the channel means and so have known logits."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from mlat.api import Attack, DataSource, MlatError, import_model, load_model
from mlat.artifacts.model_file import hash_model_file, read_card, write_model
from mlat.data.images import load_pixels
from mlat.models.base import score_pixels

LABELS = ["cat", "dog", "car"]
WEIGHT = np.float32([[60, -5, 0], [0, 60, -5], [-5, 0, 60]])
BIAS = np.float32([-27, -28, -29])
IMAGES = torch.randint(256, (5, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255


def compute_logits(images):
    return images.mean((2, 3)) @ torch.from_numpy(WEIGHT) + torch.from_numpy(BIAS)


class LinearModule(torch.nn.Module):
    def forward(self, images):
        return compute_logits(images)


def create_graph(
    shape=("N", 3, 8, 8),
    activations=(),
    preprocessing="Identity",
    input_type=TensorProto.FLOAT,
    weight=WEIGHT,
    bias=BIAS,
):
    axes = [1, 2] if shape[3] == 3 else [2, 3]
    nodes = [
        helper.make_node("Cast", ["image"], ["float"], to=TensorProto.FLOAT),
        helper.make_node(preprocessing, ["float"], ["pixels"]),
        helper.make_node("ReduceMean", ["pixels"], ["means"], axes=axes, keepdims=0),
        helper.make_node("MatMul", ["means", "weight"], ["product"], doc_string="/home/user/a.py"),
        helper.make_node("Add", ["product", "bias"], ["scores0"]),
    ]
    for index, name in enumerate(activations):
        nodes.append(helper.make_node(name, [f"scores{index}"], [f"scores{index + 1}"]))
    graph = helper.make_graph(
        nodes,
        "tagger",
        [helper.make_tensor_value_info("image", input_type, shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, [shape[0], 3])],
        [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, {"labels": json.dumps(LABELS)})
    return model


def import_graph(graph, **options):
    onnx.save(graph, "tagger.onnx")
    imported = import_model("tagger.onnx", **options)
    Path("tagger.onnx").unlink()
    model = load_model("model.safetensors")
    assert model.fingerprint == imported.fingerprint == hash_model_file(model.path)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shape": (1, 3, 8, 8)},
        {"shape": (4, 8, 8, 3), "activations": ["Sigmoid", "Identity"]},
        {"input_type": TensorProto.UINT8, "weight": WEIGHT / 255},
    ],
    ids=["dynamic batch", "batch of 1", "NHWC probabilities", "uint8"],
)
def test_import_matches_onnx_graph_logits_and_gradients(cli, options):
    model = import_graph(create_graph(**options))
    assert model.card.labels == tuple(LABELS)
    images = torch.cat([IMAGES, torch.ones(1, 3, 8, 8)])  # The sigmoid rounds the last to 1.
    torch.testing.assert_close(
        model.compute_logits(images), compute_logits(images), atol=1e-4, rtol=0
    )
    images.requires_grad_()
    (gradient,) = torch.autograd.grad(model.module(images)[:, 0].sum(), images)
    torch.testing.assert_close(gradient[0].sum((1, 2)), torch.from_numpy(WEIGHT[:, 0]))
    assert b"/home/user" not in model.path.read_bytes()
    for method in ("pgd", "ml-dp"):
        result = Attack(model, method, eps=0.2)(IMAGES, type="hide-all")
        expected = Attack(LinearModule(), method, eps=0.2)(IMAGES, type="hide-all")
        assert result.success.any() and torch.equal(result.success, expected.success)


def test_dotted_value_names_keep_the_fast_backend(cli):
    graph = create_graph(preprocessing="Relu")
    graph.graph.node[1].output[0] = graph.graph.node[2].input[0] = "/layer.1/Relu"
    attack = Attack(import_graph(graph), "auto", eps=0.2, backend="unfused")
    assert attack(IMAGES, type="hide-all").success.any()


def test_import_inverts_probabilities_without_a_final_sigmoid(cli):
    model = import_graph(create_graph(activations=["Sigmoid", "Abs"]))
    logits = model.compute_logits(IMAGES)
    torch.testing.assert_close(logits.sigmoid(), compute_logits(IMAGES).sigmoid())


def test_import_selects_the_scores_among_several_outputs(cli):
    graph = create_graph(activations=["Sigmoid"])
    graph.graph.output.insert(0, helper.make_tensor_value_info("pixels", TensorProto.FLOAT, None))
    logits = import_graph(graph).compute_logits(IMAGES)
    torch.testing.assert_close(logits, compute_logits(IMAGES), atol=1e-4, rtol=0)


def test_graph_without_gradients_is_scored_but_not_differentiated(cli, photos_csv):
    graph = create_graph(
        ("N", 3, 32, 32), preprocessing="Round", weight=WEIGHT / 255, bias=BIAS / 3
    )
    model = import_graph(graph, value_range=(0, 255), data=photos_csv)
    assert not hasattr(model, "module")
    assert json.loads(cli("model", "eval", "--json").out)["map"] == 1
    cli("attack", "--method", "pgd", fails="needs gradients")


def test_harden_rejects_onnx_graph(cli):
    import_graph(create_graph())
    cli("train", "--from", "model.safetensors", "--adversarial", 0.01, fails="can't be trained")


def test_conversion_that_changes_logits_is_discarded(cli, monkeypatch):
    monkeypatch.setattr(
        "onnx2pytorch.ConvertModel.forward", lambda self, images: 1.01 * compute_logits(images)
    )
    assert not hasattr(import_graph(create_graph()), "module")


def test_import_finds_the_normalization_that_scores_best(cli, photos_csv):
    # The logits rise with a channel only where it is negative, as it is after normalization.
    graph = create_graph(("N", 3, 32, 32), preprocessing="Abs", weight=-60 * np.eye(3, dtype="f"))
    card = import_graph(graph, data=photos_csv).card
    assert card.mean[0] > 0.4 and card.metrics["map"] == 1
    graph = create_graph(("N", 3, 32, 32))
    assert import_graph(graph, data=photos_csv, force=True).card.mean == (0, 0, 0)


def save_with_external_data(location):
    graph = create_graph()
    onnx.save(graph, "tagger.onnx", save_as_external_data=True, location=location, size_threshold=0)


def test_import_embeds_external_data(cli):
    save_with_external_data("tagger.onnx.data")
    import_model("tagger.onnx")
    Path("tagger.onnx.data").unlink()
    logits = load_model("model.safetensors").compute_logits(IMAGES)
    torch.testing.assert_close(logits, compute_logits(IMAGES), atol=1e-4, rtol=0)
    cli("model", "import", "tagger.onnx", "--force", fails="Can't read tagger.onnx.data")


def test_graph_reads_no_other_file(cli):
    import_graph(create_graph())
    save_with_external_data("other.bin")
    cli("model", "import", "tagger.onnx", "--force", fails="keeps weights in 'other.bin'")
    path = Path("model.safetensors")
    content = torch.tensor(list(Path("tagger.onnx").read_bytes()), dtype=torch.uint8)
    write_model(path, read_card(path), {"body._extra_state": content}, 0, {})
    with pytest.raises(MlatError, match="refers to another file"):
        load_model(path)


@pytest.mark.parametrize(
    ("graph_options", "options", "message"),
    [
        ({"shape": ("N", 3, "H", "W")}, {}, "takes images of any size"),
        ({}, {"size": 16}, "8x8 only"),
        ({}, {"labels": ["cat"]}, "3 outputs and 1 names"),
        ({"activations": ["Softmax"]}, {}, "softmax"),
        ({"activations": ["RandomNormalLike"]}, {}, "stochastic"),
        ({"activations": ["Unknown"]}, {}, "onnxruntime can't load"),
        ({"input_type": TensorProto.INT64}, {}, "float or uint8 images"),
    ],
)
def test_import_rejects_invalid_graph(cli, graph_options, options, message):
    with pytest.raises(MlatError, match=message):
        import_graph(create_graph(**graph_options), **options)


def test_import_rejects_custom_operator_and_damaged_file(cli):
    graph = create_graph()
    graph.graph.node[1].domain = "com.example"
    with pytest.raises(MlatError, match="needs code from outside"):
        import_graph(graph)
    Path("tagger.onnx").write_bytes(create_graph().SerializeToString()[:100])
    cli("model", "import", "tagger.onnx", fails="is damaged")


@pytest.mark.parametrize("path", ["export/model.onnx", "export/onnx/model.onnx"])
def test_import_reads_labels_and_processor_of_transformers_export(cli, path):
    graph = create_graph(shape=("N", 3, "H", "W"))
    del graph.metadata_props[:]
    graph.graph.input[0].name = graph.graph.node[0].input[0] = "pixel_values"
    Path(path).parent.mkdir(parents=True)
    onnx.save(graph, path)
    transformers.ResNetConfig(id2label=dict(enumerate(LABELS))).save_pretrained("export")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 8}, crop_pct=0.5)
    processor.save_pretrained("export")
    image = Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20).convert("RGB")

    model = import_model(path)
    pixels = load_pixels(lambda: image, model.card.size, model.card.preprocessing)
    expected = compute_logits(processor(image, return_tensors="pt")["pixel_values"])
    assert model.card.labels == tuple(LABELS)
    np.testing.assert_allclose(score_pixels(model, pixels[None]), expected, atol=1e-3)


def test_import_rejects_outputs_in_another_order_than_data(cli, photos_csv):
    order = [1, 0, 2]
    graph = create_graph(weight=WEIGHT[:, order], bias=BIAS[order])
    del graph.metadata_props[:]
    rows = photos_csv.read_text().replace("train", "test").replace("val", "test")
    Path("labels.csv").write_text(rows)
    options = {"data": DataSource("labels.csv", images=str(photos_csv.parent)), "mean": 0}
    with pytest.raises(MlatError, match=r"`labels`.*dog,cat,car"):
        import_graph(graph, **options)
    assert not Path("model.safetensors").exists()
    assert import_graph(graph, labels=["dog", "cat", "car"], **options).card.metrics["map"] == 1


def test_import_rejects_options_of_checkpoints(cli):
    with pytest.raises(MlatError, match="`transform_input` does not apply"):
        import_graph(create_graph(), transform_input=True)
