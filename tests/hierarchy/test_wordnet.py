import numpy as np
import pytest

from mlat.artifacts.graph_file import SHIPPED_GRAPHS, read_shipped_graph
from mlat.data.synthetic import LABELS as SHAPES
from mlat.errors import MlatError
from mlat.hierarchy.graph import Graph, Node
from mlat.hierarchy.wordnet.builder import build_graph_from_senses, check_senses_found
from mlat.hierarchy.wordnet.disambiguation import choose_senses, load_shipped_senses
from mlat.training.label_embeddings import compute_wordnet_vectors

PAPER_VOC = {
    "organism": "person pottedplant vertebrate",
    "vertebrate": "bird placental",
    "placental": "carnivore ungulate",
    "carnivore": "cat dog",
    "ungulate": "horse bovid",
    "bovid": "cow sheep",
    "instrumentality": "bottle tvmonitor furniture conveyance",
    "furniture": "diningtable seat",
    "seat": "chair sofa",
    "conveyance": "public_transport vehicle",
    "public_transport": "bus train",
    "vehicle": "craft wheeled_vehicle",
    "craft": "aeroplane boat",
    "wheeled_vehicle": "bicycle motor_vehicle",
    "motor_vehicle": "car motorbike",
}


def get_children(graph):
    return {name: set(children) for name, children in graph.children.items() if children}


@pytest.fixture
def no_shipped_senses(monkeypatch):
    monkeypatch.setattr("mlat.hierarchy.wordnet.disambiguation.load_shipped_senses", dict)


def build_graph(labels, overrides=None):
    senses = choose_senses(labels, overrides)
    check_senses_found(senses)
    return build_graph_from_senses(senses)


def choose_synset_names(labels, overrides=None):
    senses = choose_senses(labels, overrides)
    return {sense.label: sense.synset and sense.synset.name() for sense in senses}


def test_voc_graph_matches_paper():
    graph = build_graph(list(load_shipped_senses()["voc"]))
    assert len(graph.nodes) == 35
    assert get_children(graph) == {
        name: set(child_names.split()) for name, child_names in PAPER_VOC.items()
    }


@pytest.mark.parametrize("name", SHIPPED_GRAPHS)
def test_shipped_graphs_match_builder_output(name):
    labels = SHAPES if name == "shapes" else list(load_shipped_senses()[name])
    assert read_shipped_graph(name) == build_graph(labels)


def test_coco_graph_has_expected_senses_and_leaf_labels():
    graph = read_shipped_graph("coco")
    chosen = {node.name: node.synset for node in graph.nodes}
    assert [chosen[label] for label in ("kite", "mouse", "toaster", "hot dog")] == [
        "kite.n.03",
        "mouse.n.04",
        "toaster.n.02",
        "hotdog.n.02",
    ]
    assert not any(graph.children[label] for label in graph.labels)


def test_nus_wide_graph_retains_all_labels():
    graph = read_shipped_graph("nus-wide")
    assert (len(graph.labels), len(graph.abstract)) == (81, 36)
    assert set(graph.children["animal"]) == {"coral", "vertebrate"}


def test_shapes_graph_has_expected_roots():
    graph = read_shipped_graph("shapes")
    assert {node.name for node in graph.nodes if not node.parents} == {"plane_figure", "curve"}


@pytest.mark.parametrize(("name", "min_correct"), [("voc", 17), ("coco", 75), ("nus-wide", 69)])
def test_choose_senses_recovers_shipped_senses_without_priors(no_shipped_senses, name, min_correct):
    table = load_shipped_senses()[name]
    synset_names = choose_synset_names(list(table))
    assert (
        sum(table[label].removeprefix("kind of ") == synset_names[label] for label in table)
        >= min_correct
    )


@pytest.mark.parametrize(
    ("labels", "synset"),
    [
        ("mouse,cat,dog", "mouse.n.01"),
        ("mouse,cat,dog,car,keyboard", "mouse.n.04"),
        ("mouse,keyboard,monitor,printer", "mouse.n.04"),
        ("crane,bulldozer,truck", "crane.n.04"),
        ("crane,heron,duck", "crane.n.05"),
        ("kite,heron,duck", "kite.n.04"),
        ("orange,red,blue,green", "orange.n.02"),
        ("orange,apple,kiwi", "orange.n.01"),
        ("star,planet,comet", "star.n.01"),
        ("star,triangle,hexagon", "star.n.05"),
        ("man,lion,chimpanzee,car", "man.n.01"),
        ("boxer,pug,beagle", "boxer.n.04"),
        ("nail,hammer,screw", "nail.n.02"),
        ("nail,hand,foot", "nail.n.01"),
    ],
)
def test_choose_senses_uses_label_context(labels, synset):
    assert choose_senses(labels.split(","))[0].synset.name() == synset


@pytest.mark.parametrize(
    ("label", "synset"),
    [
        ("geese", "goose.n.01"),
        ("Buses", "bus.n.01"),
        ("glasses", "spectacles.n.01"),
        ("TrafficLights", "traffic_light.n.01"),
        ("firetruck", "fire_engine.n.01"),
        ("wine_glass", "wineglass.n.01"),
        ("pottedplant", "pot_plant.n.01"),
        ("café", "cafe.n.01"),
        ("001.Black_footed_Albatross", "black-footed_albatross.n.01"),
        ("bat_(animal)", "bat.n.01"),
        ("mouse (computer equipment)", "mouse.n.04"),
        ("tench, Tinca tinca", "tench.n.01"),
        ("red car", "car.n.01"),
        ("cup of coffee", "cup.n.01"),
        ("dog.n.01", "dog.n.01"),
        ("no_helmet", None),
        ("pikachu", None),
        ("猫", None),
        ("?", None),
    ],
)
def test_choose_senses_normalizes_spelling(no_shipped_senses, label, synset):
    assert choose_synset_names([label]) == {label: synset}


def test_build_graph_reports_unknown_label_and_accepts_override():
    labels = ["cat", "dog", "car", "zorblax", "qwxz"]
    with pytest.raises(MlatError, match=r"(?s)'zorblax', 'qwxz'.*`senses` 'zorblax=none'"):
        build_graph(labels)
    graph = build_graph(labels, {"*": "none", "qwxz": "lorry"})
    assert graph.labels == tuple(labels)
    assert graph.nodes[3] == Node("zorblax")
    assert graph.nodes[4].synset.startswith("lorry.n.")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mouse": "mouse.n.09"}, r"mouse\.n\.04 \(mouse, computer mouse"),
        ({"mouse": "run.v.01"}, "no such noun sense"),
        ({"mouse": "zorblax"}, "no such noun sense"),
        ({"muose": "mouse.n.04"}, "Did you mean 'mouse'"),
    ],
)
def test_choose_senses_rejects_invalid_override(overrides, message):
    with pytest.raises(MlatError, match=message):
        build_graph(["cat", "mouse"], overrides)


@pytest.mark.parametrize("override", ["Kind of car", "KIND OF CAR.N.01", " kind  of car.n.01 "])
def test_override_ignores_case_and_spacing(override):
    (sense,) = choose_senses(["taxi"], {"taxi": override})
    assert (sense.synset.name(), sense.partial) == ("car.n.01", True)


def test_override_takes_precedence_over_shipped_sense():
    assert (
        choose_synset_names(list(load_shipped_senses()["voc"]), {"Cow": "cow.n.01"})["cow"]
        == "cow.n.01"
    )


def test_build_graph_nests_synonyms_and_hyponyms():
    assert get_children(build_graph(["animal", "dog", "cat"])) == {
        "animal": {"carnivore"},
        "carnivore": {"dog", "cat"},
    }
    assert get_children(build_graph(["sofa", "couch", "dog"])) == {"sofa.n.01": {"sofa", "couch"}}
    assert get_children(build_graph(["red car", "taxi", "dog"])) == {"car": {"red car", "taxi"}}
    narrower = build_graph(["car", "taxi", "dog"], {"car": "kind of car.n.01"})
    assert get_children(narrower) == {"car.n.01": {"car", "taxi"}}


def test_wordnet_vector_similarity_increases_with_common_hypernyms(caplog):
    labels = ["cat", "dog", "bird", "car", "zorblax"]
    vectors = compute_wordnet_vectors(labels)
    similarity = vectors @ vectors.T
    assert vectors.dtype == np.float32
    assert np.diag(similarity) == pytest.approx(1)
    assert similarity[0, 1] > similarity[0, 2] > similarity[0, 3] > similarity[0, 4] == 0
    assert "no noun for zorblax, so" in caplog.text


def test_wordnet_vectors_use_graph_synsets(caplog):
    labels, graph = ["cat", "zorblax", "car"], Graph([Node("Zorblax", "dog.n.01")])
    assert (
        compute_wordnet_vectors(labels, graph) == compute_wordnet_vectors(["cat", "dog", "car"])
    ).all()
    assert "no noun" not in caplog.text
