"""Whole architectures with seeded weights, exported with dynamic shapes. Needs the `export` extra.

A builder gives a module and, for each input, an example and its dynamic axes.
"""

import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

IMAGE = {0: "batch", 2: "height", 3: "width"}
TOKENS = {0: "batch", 1: "length"}

BUILDERS = {}


def architecture(build):
    BUILDERS[build.__name__.replace("_", "-")] = build
    return build


def image(size, channels=3, axes=IMAGE):
    return {"image": (torch.randn(1, channels, size, size), axes)}


class FirstOutput(nn.Module):
    """Calls a model of transformers with named inputs, and keeps its first output."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names or ("pixel_values",)

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def unit(channels, filters, window=3, stride=1, activation=nn.SiLU):
    conv = nn.Conv2d(channels, filters, window, stride, window // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation())


class C2f(nn.Module):
    def __init__(self, channels, filters, depth=1):
        super().__init__()
        half = filters // 2
        self.first, self.last = unit(channels, filters, 1), unit((2 + depth) * half, filters, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(half, half), unit(half, half)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """The layers of YOLOv8n, up to the boxes' distances and the scores."""

    def __init__(self):
        super().__init__()

        def stage(a, b, depth):
            return nn.Sequential(unit(a, b, 3, 2), C2f(b, b, depth))

        def head(a, width, results):
            return nn.Sequential(unit(a, width), unit(width, width), nn.Conv2d(width, results, 1))

        self.to8 = nn.Sequential(unit(3, 16, 3, 2), stage(16, 32, 1), stage(32, 64, 2))
        self.to16, self.to32 = stage(64, 128, 2), stage(128, 256, 1)
        self.squeeze, self.mix = unit(256, 128, 1), unit(512, 256, 1)
        self.up16, self.up8 = C2f(384, 128), C2f(192, 64)
        self.shrink8, self.shrink16 = unit(64, 64, 3, 2), unit(128, 128, 3, 2)
        self.down16, self.down32 = C2f(192, 128), C2f(384, 256)
        self.boxes = nn.ModuleList(head(a, 64, 64) for a in (64, 128, 256))
        self.scores = nn.ModuleList(head(a, 80, 80) for a in (64, 128, 256))
        self.expectation = nn.Conv2d(16, 1, 1, bias=False)

    def forward(self, x):
        p8 = self.to8(x)
        p16 = self.to16(p8)
        pools = [self.squeeze(self.to32(p16))]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        p32 = self.mix(torch.cat(pools, 1))
        p16 = self.up16(torch.cat([F.interpolate(p32, scale_factor=2), p16], 1))
        p8 = self.up8(torch.cat([F.interpolate(p16, scale_factor=2), p8], 1))
        p16 = self.down16(torch.cat([self.shrink8(p8), p16], 1))
        p32 = self.down32(torch.cat([self.shrink16(p16), p32], 1))
        levels = zip((p8, p16, p32), self.boxes, self.scores, strict=True)
        found = torch.cat([torch.cat([b(p), s(p)], 1).flatten(2) for p, b, s in levels], 2)
        bins, scores = found.split([64, 80], 1)
        bins = bins.reshape(x.shape[0], 4, 16, -1).transpose(1, 2).softmax(1)
        return torch.cat([self.expectation(bins).flatten(1, 2), scores.sigmoid()], 1)


@architecture
def yolo():
    return Yolo(), image(416)


@architecture
def convnext():
    config = hf.ConvNextConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 6, 2], layer_scale_init_value=0.5
    )
    return FirstOutput(hf.ConvNextForImageClassification(config)), image(224)


@architecture
def segformer():
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19))
    return FirstOutput(model), image(256)


class DenseBlock(nn.Module):
    def __init__(self, width=32, growth=16):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width + i * growth, growth, 3, 1, 1) for i in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, 1, 1)

    def forward(self, x):
        parts = [x]
        for conv in self.convs:
            parts.append(F.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(parts, 1))


@architecture
def superres():
    """ESRGAN's dense blocks, then EDSR's pixel shuffles."""
    layers = [nn.Conv2d(3, 32, 3, 1, 1), DenseBlock(), DenseBlock(), DenseBlock()]
    for _ in range(2):
        layers += [nn.Conv2d(32, 128, 3, 1, 1), nn.PixelShuffle(2), nn.PReLU(32)]
    return nn.Sequential(*layers, nn.Conv2d(32, 3, 3, 1, 1)), image(96)


@architecture
def conformer():
    config = hf.Wav2Vec2ConformerConfig(
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        conv_dim=[128] * 7,
    )
    model = FirstOutput(hf.Wav2Vec2ConformerModel(config), "input_values")
    return model, {"audio": (torch.randn(1, 64000), TOKENS)}


@architecture
def deberta():
    config = hf.DebertaV2Config(
        vocab_size=8000, hidden_size=384, num_hidden_layers=4, num_attention_heads=6,
        intermediate_size=1536, relative_attention=True, position_buckets=256, share_att_key=True,
        pos_att_type=["p2c", "c2p"], norm_rel_ebd="layer_norm", position_biased_input=False,
    )  # fmt: skip
    ids = torch.randint(8000, (1, 128))
    model = FirstOutput(hf.DebertaV2Model(config), "input_ids", "attention_mask")
    return model, {"ids": (ids, TOKENS), "mask": (torch.ones_like(ids), TOKENS)}


class CachedDecoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, positions, mask, *past):
        cache = hf.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        hidden = self.model(
            ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        )[0]
        return hidden, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def decoder(model, length, past):
    config = model.config
    mask = torch.full((1, 1, length, past + length), -1e9).triu(past + 1)
    inputs = {
        "ids": (torch.randint(4000, (1, length)), TOKENS),
        "positions": (torch.arange(past, past + length)[None], TOKENS),
        "mask": (mask, {0: "batch", 2: "length", 3: "total"}),
    }
    for i in range(2 * config.num_hidden_layers):
        cached = torch.randn(1, config.num_key_value_heads, past, config.head_dim)
        inputs[f"past{i}"] = (cached, {0: "batch", 2: "past"})
    return CachedDecoder(model), inputs


def llama(length, past):
    config = hf.LlamaConfig(
        vocab_size=4000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=2,
        num_attention_heads=16, num_key_value_heads=4, attn_implementation="eager",
    )  # fmt: skip
    return decoder(hf.LlamaModel(config), length, past)


@architecture
def llama_decode():
    return llama(1, 2000)


@architecture
def llama_prefill():
    return llama(128, 128)


@architecture
def smollm2():
    """The 30 layers of SmolLM2-135M, with its output layer."""
    config = hf.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
        attn_implementation="eager",
    )  # fmt: skip
    return decoder(hf.LlamaForCausalLM(config), 8, 8)


@architecture
def t5_encoder():
    """The encoder of T5-small."""
    ids = torch.randint(8000, (1, 64))
    config = hf.T5Config(attn_implementation="eager")
    model = FirstOutput(hf.T5EncoderModel(config), "input_ids", "attention_mask")
    return model, {"ids": (ids, TOKENS), "mask": (torch.ones_like(ids), TOKENS)}


@architecture
def detr():
    config = hf.DetrConfig(
        backbone_config=hf.ResNetConfig(out_features=["stage4"]), attn_implementation="eager"
    )
    return FirstOutput(hf.DetrForObjectDetection(config)), image(320)


@architecture
def swin():
    config = hf.SwinConfig(embed_dim=64, depths=[2, 2, 2, 2], num_heads=[2, 4, 8, 16])
    return FirstOutput(hf.SwinForImageClassification(config)), image(224, axes={0: "batch"})


class UNet(nn.Module):
    """Three levels, with group norms, pools on the way down and transposed convolutions back up."""

    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(channels, filters):
            return nn.Sequential(
                *(nn.Conv2d(channels, filters, 3, 1, 1), nn.GroupNorm(8, filters), nn.SiLU()),
                *(nn.Conv2d(filters, filters, 3, 1, 1), nn.GroupNorm(8, filters), nn.SiLU()),
            )

        self.down = nn.ModuleList(block(a, b) for a, b in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.up = nn.ModuleList(block(a, b) for a, b in pairwise(widths[::-1]))
        self.classes = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.classes(x).softmax(1)


@architecture
def unet():
    return UNet(), image(192)


def export(name: str, path: Path) -> None:
    """Write the model, and its example inputs in an `.npz` file beside it."""
    torch.manual_seed(0)
    module, inputs = BUILDERS[name]()
    examples = {key: example for key, (example, _) in inputs.items()}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Users still bring files from the deprecated exporter.
        torch.onnx.export(
            module.eval(), (*examples.values(),), path, input_names=list(inputs), dynamo=False,
            dynamic_axes={key: axes for key, (_, axes) in inputs.items()}, opset_version=18,
        )  # fmt: skip
    np.savez(path.with_suffix(".npz"), **{key: x.numpy() for key, x in examples.items()})
