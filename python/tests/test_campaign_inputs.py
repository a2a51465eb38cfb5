"""Campaigns on models that take more than one tensor, or answer with more than class scores."""

import pytest
import torch
from torch import nn

import bitmend
from forms import library


def struck(model, record, answer):
    with bitmend.inject(model, record["fault"], record["seed"]), torch.no_grad():
        return answer()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Bilinear(4, 3, 5)

    def forward(self, left, right):
        return self.mix(left, right)


def test_a_tuple_is_the_arguments_with_or_without_labels():
    model, pair = Pair().eval(), (torch.randn(7, 4), torch.randn(7, 3))
    labels = model(*pair).argmax(1)
    for batch, labelled in [(pair, 0), ((pair, labels), 7), ((*pair, labels), 7)]:
        result = bitmend.campaign(model, [batch], "flips=1,bits=30", "off", trials=5)
        manifest = result.manifest
        assert (manifest["inputs"], manifest["labelled"]) == (7, labelled)
        for record in result.records:
            now = struck(model, record, lambda: model(*pair).argmax(1))
            assert record["changed"] == (now != labels).sum()
        assert result.results[0]["silent"] > 0


def confident(output):
    keep = output["scores"] >= 0.5
    return output["boxes"][keep], output["labels"][keep]


def matched(clean, faulty):
    """Whether the boxes pair off, by torchvision's overlap and NetworkX's matching."""
    (boxes, labels), (other_boxes, other_labels) = confident(clean), confident(faulty)
    if len(boxes) != len(other_boxes):
        return False
    overlap = library("torchvision.ops").box_iou(boxes, other_boxes)
    is_same = (boxes[:, None] == other_boxes).all(-1)
    fits = ((overlap >= 0.5) | is_same) & (labels[:, None] == other_labels)
    networkx = library("networkx")
    graph = networkx.Graph([(a, -1 - b) for a, b in fits.nonzero().tolist()])
    return len(networkx.max_weight_matching(graph)) == len(boxes)


@pytest.fixture
def detector():
    """torchvision's RetinaNet on a small backbone, made confident of some boxes."""
    detection = library("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    model = detection.RetinaNet(backbone, 3, min_size=32, max_size=48, anchor_generator=anchors)
    for layer in model.head.classification_head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.2)
            nn.init.zeros_(layer.bias)
    return model.eval()


def test_a_detectors_images_each_count_and_their_boxes_are_matched(detector):
    images = [torch.rand(3, 32, 32 + 4 * number) for number in range(5)]
    with torch.no_grad():
        clean = detector(images)
    assert all(len(confident(output)[0]) for output in clean)
    faults = ["flips=1,bits=0", "flips=3,bits=sign,tensors=backbone.*"]
    result = bitmend.campaign(detector, [images], faults, "off", trials=8)
    assert result.manifest["inputs"] == 5
    for record in result.records:
        now = struck(detector, record, lambda: detector(images))
        assert record["changed"] == sum(not same for same in map(matched, clean, now))
    assert [row["silent"] > 0 for row in result.results] == [False, True]

    targets = [{"boxes": torch.zeros(0, 4)}] * 5
    with pytest.warns(UserWarning, match="cannot be struck: 'transform'"):
        fault = "activations=1,bits=30"
        result = bitmend.campaign(detector, [(images, targets)], fault, "off", trials=10)
    assert len(result.records[0]["activation_sites"]) == 5 and result.results[0]["silent"] > 0


@pytest.mark.models
def test_a_tokenizers_batch_and_generated_tokens():
    transformers, name = library("transformers"), "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is", "One, two,", "Memory faults flip bits in"]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    model.generation_config.update(max_new_tokens=3, pad_token_id=tokenizer.pad_token_id)

    clean = model.generate(**batch)
    faults = ["flips=1,bits=0", "flips=40,bits=sign,tensors=*.ln_f.weight"]
    result = bitmend.campaign(model, [batch], faults, "off", trials=1, compare="tokens")
    assert result.manifest["inputs"] == 3
    for record in result.records:
        now = struck(model, record, lambda: model.generate(**batch))
        assert record["changed"] == (now != clean).any(1).sum()
    assert [record["outcome"] for record in result.records] == ["masked", "silent"]

    fault = "activations=1,bits=30,layers=lm_head"
    (record,) = bitmend.campaign(model, [batch], fault, "off", trials=1).records
    assert len(record["activation_sites"]) == 3
