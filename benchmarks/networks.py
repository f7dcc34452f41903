"""Download the benchmark networks, convert them to ONNX and `.mnn`, and store their float64 results.

Needs torch, torchvision, timm, transformers, scikit-image, onnx and MNN.
Usage: python benchmarks/networks.py DIRECTORY [NAME...]
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from mnn_engine import convert_onnx

TIMM = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
}
SIX = [*TIMM, "squeezenet1_1", "minilm"]


def vision_network(name):
    """A timm network with its trained weights, or any torchvision network with seeded ones."""
    import timm
    import torch
    import torchvision

    torch.manual_seed(0)
    if name in TIMM:
        return timm.create_model(TIMM[name], pretrained=True).eval()
    return torchvision.models.get_model(name).eval()


def write_onnx(name, target):
    import torch
    from huggingface_hub import hf_hub_download

    if name == "minilm":
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), target)
        return
    torch.onnx.export(
        vision_network(name),
        torch.zeros(1, 3, 224, 224),
        target,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def photographs():
    """A whole view and fifteen crops of each of four photographs, normalised as for ImageNet."""
    import skimage

    random, views = np.random.default_rng(0), []
    for photograph in (
        skimage.data.chelsea(),
        skimage.data.astronaut(),
        skimage.data.coffee(),
        skimage.data.rocket(),
    ):
        views.append(skimage.transform.resize(photograph, (224, 224)))
        for top, left in random.integers(0, np.subtract(photograph.shape[:2], 224), (15, 2)):
            views.append(photograph[top : top + 224, left : left + 224] / 255)
    images = (np.stack(views) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)


def write_reference(name, target):
    """Inputs, and under "expected" PyTorch's result in float64."""
    import torch
    import transformers

    with torch.no_grad():
        if name == "minilm":  # with the tanh GELU that MNN's converter puts in place of the exact one
            source = "sentence-transformers/all-MiniLM-L6-v2"
            network = transformers.AutoModel.from_pretrained(source, hidden_act="gelu_pytorch_tanh").double()
            ids = np.random.default_rng(0).integers(1000, 20000, (8, 128))
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            expected = network(**{key: torch.tensor(value) for key, value in feeds.items()})[0]
        else:
            feeds = {"image": photographs()}
            expected = vision_network(name).double()(torch.tensor(feeds["image"]).double())
    np.savez(target, expected=expected.numpy(), **feeds)


def main(directory, *names):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name in names or SIX:
        source, target = (str(Path(directory, name + suffix)) for suffix in (".onnx", ".mnn"))
        write_onnx(name, source)
        convert_onnx(source, target)
        write_reference(name, Path(directory, name + ".npz"))


if __name__ == "__main__":
    main(*sys.argv[1:])
