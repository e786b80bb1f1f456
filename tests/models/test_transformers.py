"""Imports of transformers classifiers and zero-shot models, against transformers' own results."""

import json
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mlat.api import Attack, MlatError, harden, import_model, load_model
from mlat.artifacts.model_file import read_card, read_tensors, write_model
from mlat.data.loading import open_sources
from mlat.data.resizing import fit_image
from mlat.data.source import to_data_sources
from mlat.gradients.selection import select_backend
from mlat.metrics import tune_thresholds
from mlat.pipeline.evaluate import predict_split
from mlat.progress import SILENT

LABELS = ["cat", "dog", "car"]
SQUARE = {"height": 32, "width": 32}
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = ENCODER | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
CLASSIFIERS = {
    "ViT": (VISION | {"initializer_range": 0.3}, "ViT", {"size": SQUARE}),
    "ResNet": (STAGES | {"embedding_size": 8}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "ConvNext": (
        STAGES | {"num_stages": 2, "initializer_range": 0.3},
        "ConvNext",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.7, "image_mean": [0.1, 0.4, 0.7]},
    ),
}


def save_classifier(name, processor=None):
    fields, processor_name, processor_fields = CLASSIFIERS[name]
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(
        **fields, id2label=dict(enumerate(LABELS)), problem_type="multi_label_classification"
    )
    model = getattr(transformers, f"{name}ForImageClassification")(config).eval()
    processor_class = getattr(transformers, f"{processor_name}ImageProcessor")
    processor = processor or processor_class(**processor_fields)
    model.save_pretrained("saved")
    processor.save_pretrained("saved")
    return model, processor


def save_zero_shot_model(name):
    tokens = [*string.printable, *(f"{letter}</w>" for letter in string.printable)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    text_config = ENCODER | {"vocab_size": len(tokens), "max_position_embeddings": 32}
    text_config |= {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(text_config=text_config, vision_config=VISION)
    model = getattr(transformers, f"{name}Model")(config).eval()
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    if name == "Siglip":
        model.logit_bias.data.fill_(-3)
        model.logit_scale.data.fill_(2)
    for part in (model, tokenizer, processor):
        part.save_pretrained("saved")
    return model, tokenizer, processor


def edit_config(**values):
    path = Path("saved/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def create_photos():
    generator = np.random.default_rng(1)
    sizes = ((50, 77), (91, 40), (20, 25))
    return [Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]


def prepare_images(model):
    card = model.card
    arrays = [fit_image(photo, card.size, card.preprocessing) for photo in create_photos()]
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2) / 255


def assert_file_reproduces(expected_logits):
    model = load_model("model.safetensors")
    logits = model.compute_logits(prepare_images(model))
    assert expected_logits.std(0).min() > 1e-3
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)
    return model


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_import_reproduces_classifier_and_processor(cli, name):
    network, processor = save_classifier(name)
    imported = import_model("saved")
    Path("saved").rename("moved")
    model = assert_file_reproduces(
        network(**processor(create_photos(), return_tensors="pt")).logits
    )
    assert model.card.labels == tuple(LABELS) and model.fingerprint == imported.fingerprint
    assert type(model.module.head) is torch.nn.Linear
    backend = select_backend(model.module, model.capabilities, prepare_images(model), "fp32")
    assert backend.name == "fused" or name != "ResNet"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("MobileViT", {"size": {"shortest_edge": 41}, "crop_size": SQUARE}),
        ("EfficientNet", {"size": SQUARE, "resample": 3}),
        ("DeiT", {"size": {"height": 37, "width": 39}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("ViT", {"size": SQUARE, "rescale_factor": 1 / 127.5, "do_normalize": False}),
    ],
)
def test_import_reproduces_other_processors(cli, name, fields):
    processor = getattr(transformers, f"{name}ImageProcessor")(**fields)
    network, _ = save_classifier("ResNet", processor)
    import_model("saved")
    assert_file_reproduces(network(**processor(create_photos(), return_tensors="pt")).logits)


def test_config_fields_that_name_code_are_ignored(cli):
    network, processor = save_classifier("ViT")
    Path("saved/custom.py").write_text("open('executed', 'w')")
    fields = {
        "auto_map": {"AutoConfig": "custom.Config", "AutoImageProcessor": "custom.Processor"},
        "attn_implementation": "unknown_kernel",
        "backbone": "unknown_backbone",
        "_name_or_path": str(Path.cwd()),
    }
    edit_config(**fields)
    card = import_model("saved").card
    assert not set(fields) & set(card.network["config"])
    path = Path("model.safetensors")
    network_description = card.network | {"config": card.network["config"] | fields}
    write_model(path, replace(card, network=network_description), read_tensors(path), 0, {})
    assert_file_reproduces(network(**processor(create_photos(), return_tensors="pt")).logits)
    assert not Path("executed").exists()
    write_model(path, replace(card, backbone="AutoModel"), read_tensors(path), 0, {})
    with pytest.raises(MlatError, match="Unknown transformers architecture"):
        load_model(path)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"model_type": "custom"}, {}, "its own code is never run"),
        ({"architectures": ["ViTModel"]}, {}, "is a ViTModel, not a ViTForImage"),
        ({"num_hidden_layers": 2}, {}, "lacks the weights"),
        ({"id2label": {"0": "cat"}}, {}, "another shape for the weights classifier"),
        ({"hidden_size": "wide"}, {}, "invalid config"),
        ({"id2label": {i: f"LABEL_{i}" for i in range(3)}}, {}, "outputs have no names"),
        ({}, {"labels": ["cat"]}, "3 outputs and 1 names"),
        ({}, {"prompt": "a {}"}, "`prompt` does not apply"),
    ],
)
def test_import_rejects_invalid_classifier(cli, fields, options, message):
    save_classifier("ViT")
    edit_config(**fields)
    with pytest.raises(MlatError, match=message):
        import_model("saved", **options)


def test_import_without_processor_requires_normalization(cli):
    save_classifier("ViT")
    Path("saved/preprocessor_config.json").unlink()
    cli("model", "import", "saved", fails="give --size, --mean and --std")
    cli("model", "import", "saved", "--mean", 0.5, "--std", 0.25)
    assert read_card(Path("model.safetensors")).std == (0.25,) * 3


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_zero_shot_import_reproduces_logits_without_text_tower(cli, name):
    network, tokenizer, processor = save_zero_shot_model(name)
    import_model("saved", labels=LABELS, prompt="a {}, {outdoors}", thresholds=0.5)
    padding = {"padding": "max_length", "max_length": 32} if name == "Siglip" else {"padding": True}
    texts = tokenizer(
        [f"a {label}, {{outdoors}}" for label in LABELS], **padding, return_tensors="pt"
    )
    expected = network(**texts, **processor(create_photos(), return_tensors="pt"))
    model = assert_file_reproduces(expected.logits_per_image)
    assert type(model.module.head) is torch.nn.Linear
    assert not any("token_embedding" in key for key in read_tensors(model.path))


@pytest.mark.parametrize("bias", [-3, 40])
def test_zero_shot_thresholds_are_fitted_on_the_train_split(cli, photos_csv, bias):
    network, *_ = save_zero_shot_model("Siglip")
    network.logit_bias.data.fill_(bias)
    network.save_pretrained("saved")
    cli("model", "import", "saved", "--data", photos_csv)
    model = load_model("model.safetensors")
    dataset = open_sources(to_data_sources(photos_csv))
    rows, logits = predict_split(model, dataset, "train", SILENT)
    expected = tune_thresholds(logits, dataset.label_matrix.select_rows(rows).to_dense())
    assert model.card.thresholds == pytest.approx(expected, abs=1e-4)
    assert max(model.card.thresholds) < 0.999 and model.card.metrics["split"] == "test"
    assert import_model("saved", data=photos_csv, limit=4, force=True).card.metrics["images"] == 4


@pytest.mark.parametrize("name", ["ViT", "CLIP"])
def test_harden_trains_and_stores_imported_model(cli, photos_csv, name):
    (save_classifier if name == "ViT" else save_zero_shot_model)(name)
    source = import_model("saved", data=photos_csv)
    images = prepare_images(source)
    logits = harden(source.path, adversarial=2 / 255, epochs=1).compute_logits(images)
    assert torch.equal(load_model("hardened.safetensors").compute_logits(images), logits)
    assert not torch.allclose(source.compute_logits(images), logits, atol=1e-3)


def test_zero_shot_import_rejects_missing_inputs(cli):
    save_zero_shot_model("CLIP")
    cli("model", "import", "saved", fails="needs the names to tag")
    arguments = ("model", "import", "saved", "--labels", "cat,dog")
    cli(*arguments, fails="every label would be positive")
    cli(*arguments, "--prompt", "a photo", fails="where the label goes")
    for path in Path("saved").glob("tokenizer*"):
        path.unlink()
    cli(*arguments, "--thresholds", 0.5, fails="tokenizer")


@pytest.mark.parametrize("method", ["pgd", "ml-dp"])
def test_attack_flips_labels_of_imported_vit(cli, method):
    save_classifier("ViT")
    model = import_model("saved")
    images = prepare_images(model)
    target = model.compute_logits(images) >= 0
    target[:, 0] ^= True
    assert Attack(model, method, eps=0.2)(images, target=target).success.all()
