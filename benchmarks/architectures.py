"""PyTorch modules for other_networks.py, for architectures that torchvision and transformers lack."""

from itertools import pairwise

import torch
from torch import nn


def create_block(input_width, width, kernel=3, stride=1, activation=nn.SiLU):
    convolution = nn.Conv2d(input_width, width, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), activation())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def create_stage(input_width, width):
            sizes = pairwise((input_width, width, width))
            return nn.Sequential(*(create_block(*each, activation=nn.ReLU) for each in sizes))

        self.encoder = nn.ModuleList(create_stage(*each) for each in pairwise((3, *widths)))
        self.upsampling = nn.ModuleList(nn.ConvTranspose2d(*each, 2, 2) for each in pairwise(widths[::-1]))
        self.decoder = nn.ModuleList(create_stage(*each) for each in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for stage in self.encoder:
            skips.append(stage(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for upsample, stage in zip(self.upsampling, self.decoder, strict=True):
            x = stage(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x)


class CrossStageBlock(nn.Module):
    """Concatenates both halves of the channels with each bottleneck's result on the second half."""

    def __init__(self, input_width, width, bottleneck_count=1):
        super().__init__()
        half = width // 2
        self.first = create_block(input_width, width, 1)
        self.bottlenecks = nn.ModuleList(
            Residual(create_block(half, half), create_block(half, half)) for _ in range(bottleneck_count)
        )
        self.last = create_block((2 + bottleneck_count) * half, width, 1)

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            parts.append(bottleneck(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """A YOLO-style backbone, pooling pyramid, two-way feature pyramid and three heads of 4 + 80 outputs."""

    def __init__(self):
        super().__init__()
        self.stem = create_block(3, 16, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(create_block(width // 2, width, stride=2), CrossStageBlock(width, width, count))
            for width, count in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.before_pooling, self.after_pooling = create_block(256, 128, 1), create_block(512, 256, 1)
        self.top_down = nn.ModuleList([CrossStageBlock(384, 128), CrossStageBlock(192, 64)])
        self.downsampling = nn.ModuleList(create_block(width, width, stride=2) for width in (64, 128))
        self.bottom_up = nn.ModuleList([CrossStageBlock(192, 128), CrossStageBlock(384, 256)])
        self.heads = nn.ModuleList(
            nn.Sequential(create_block(width, 80), create_block(80, 80), nn.Conv2d(80, 84, 1))
            for width in (64, 128, 256)
        )

    def forward(self, x):
        features = [self.stem(x)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        pooled = [self.before_pooling(features.pop())]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        pyramid = [self.after_pooling(torch.cat(pooled, 1))]
        for block in self.top_down:
            upsampled = nn.functional.interpolate(pyramid[-1], scale_factor=2)
            pyramid.append(block(torch.cat([upsampled, features.pop()], 1)))
        levels = [pyramid.pop()]
        for downsample, block in zip(self.downsampling, self.bottom_up, strict=True):
            levels.append(block(torch.cat([downsample(levels[-1]), pyramid.pop()], 1)))
        y = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)
        return torch.cat([y[:, :4], y[:, 4:].sigmoid()], 1)


def create_super_resolution(width=32):
    """Residual blocks and a pixel shuffle that triples the height and width."""

    def create_convolution(input_width=width, output_width=width):
        return nn.Conv2d(input_width, output_width, 3, padding=1)

    blocks = (Residual(create_convolution(), nn.ReLU(), create_convolution()) for _ in range(4))
    return nn.Sequential(
        create_convolution(3), Residual(*blocks), create_convolution(output_width=27), nn.PixelShuffle(3)
    )


def create_audio_separator(width=128, hidden_width=256):
    """A waveform encoder, dilated depthwise 1-D blocks and a transposed convolution."""
    blocks = (
        Residual(
            nn.Conv1d(width, hidden_width, 1),
            nn.PReLU(),
            nn.Conv1d(hidden_width, hidden_width, 3, padding=2**i, dilation=2**i, groups=hidden_width),
            nn.BatchNorm1d(hidden_width),
            nn.PReLU(),
            nn.Conv1d(hidden_width, width, 1),
        )
        for i in range(8)
    )
    return nn.Sequential(nn.Conv1d(1, width, 16, 8), nn.ReLU(), *blocks, nn.ConvTranspose1d(width, 2, 16, 8))


class Recurrent(nn.Module):
    """A recurrent layer, without its final state, and a linear head."""

    def __init__(self, layer, class_count=17):
        super().__init__()
        self.layer = layer
        self.head = nn.Linear(layer.hidden_size * (1 + layer.bidirectional), class_count)

    def forward(self, x):
        return self.head(self.layer(x)[0])


def create_tagger():
    lstm = nn.LSTM(64, 128, num_layers=2, bidirectional=True, batch_first=True)
    return nn.Sequential(nn.Embedding(1000, 64), Recurrent(lstm))


def create_lstm():
    return Recurrent(nn.LSTM(80, 256, num_layers=2, batch_first=True))


def create_gru():
    return Recurrent(nn.GRU(80, 256, num_layers=2, batch_first=True))


def create_bert():
    import transformers

    config = transformers.BertConfig(
        hidden_size=512,
        num_hidden_layers=4,
        num_attention_heads=8,
        intermediate_size=2048,
        attn_implementation="eager",
    )
    return transformers.BertModel(config)


def create_vision_transformer():
    import timm

    return timm.create_model("vit_small_patch16_224")
