"""Small modules as users write them. Each returns its samples' losses."""

import math

import torch
from torch import nn
from torch.nn import functional


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs, momentum=0.3)
        self.shortcut = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.shortcut(x)
        return self.relu(y)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 5, 1, 2, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.stage1 = nn.Sequential(BasicBlock(8, 8, 1), BasicBlock(8, 8, 1))
        self.stage2 = nn.Sequential(BasicBlock(8, 12, 2), BasicBlock(12, 12, 1))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(12), nn.Dropout(0.2, True), nn.Linear(12, 5)
        )

    def forward(self, image, label):
        logits = self.head(self.stage2(self.stage1(self.stem(image))))
        return functional.cross_entropy(logits, label, reduction="none", label_smoothing=0.1)

    @staticmethod
    def data(count):
        return {"image": torch.randn(count, 3, 12, 12), "label": torch.randint(5, (count,))}


class DoubleConvolution(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(
            nn.Conv2d(inputs, outputs, 3, padding="same"),
            nn.SiLU(),
            nn.Dropout2d(0.1),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.GroupNorm(2, outputs),
        )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2 = DoubleConvolution(2, 8), DoubleConvolution(8, 10)
        self.middle = DoubleConvolution(10, 12)
        self.enlarge = nn.ConvTranspose2d(12, 10, 2, stride=2)
        self.up2, self.up1 = DoubleConvolution(20, 10), DoubleConvolution(18, 8)
        self.out = nn.Conv2d(8, 1, 1)

    def forward(self, image, mask):
        first = self.down1(image)
        second = self.down2(functional.max_pool2d(first, 2))
        x = self.middle(functional.avg_pool2d(second, 2))
        x = self.up2(torch.cat([self.enlarge(x), second], 1))
        x = self.up1(torch.cat([functional.interpolate(x, scale_factor=2, mode="bilinear"), first], 1))
        losses = functional.binary_cross_entropy_with_logits(self.out(x)[:, 0], mask, reduction="none")
        return losses.view(len(image), -1).mean(1)

    @staticmethod
    def data(count):
        return {"image": torch.randn(count, 2, 8, 8), "mask": torch.rand(count, 8, 8).round()}


class Encoder(nn.Module):
    """By default its positions come first, and its padding mask comes from the data."""

    def __init__(self, batch_first=False, masks=True):
        super().__init__()
        self.batch_first, self.masks = batch_first, masks
        self.embedding = nn.Embedding(30, 24, padding_idx=0)
        self.register_buffer("positions", torch.arange(7 * 24.0).view(7, 24).sin())
        layer = nn.TransformerEncoderLayer(24, 6, 40, dropout=0.1, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(24, 1)

    def forward(self, ids, value):
        x = self.embedding(ids) * math.sqrt(24) + self.positions
        x = x if self.batch_first else x.transpose(0, 1)
        x = self.encoder(x, src_key_padding_mask=ids == 0 if self.masks else None)
        return (self.head(x.mean(1 if self.batch_first else 0)).squeeze(-1) - value) ** 2

    @staticmethod
    def data(count):
        is_kept = torch.arange(7) < torch.randint(2, 8, (count, 1))
        return {"ids": torch.randint(1, 30, (count, 7)) * is_kept, "value": torch.randn(count)}


class PlainEncoder(Encoder):
    def __init__(self):
        super().__init__(batch_first=True, masks=False)


class Translator(nn.Module):
    """Its cross-attention uses a fused weight in parts, and its output layer is tied."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 16)
        self.transformer = nn.Transformer(16, 4, 2, 2, 24, dropout=0.1, activation="gelu", batch_first=True)
        self.output = nn.Linear(16, 30, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.size(1) - 1)
        x = self.transformer(
            self.embedding(source), self.embedding(target[:, :-1]), tgt_mask=causal, tgt_is_causal=True
        )
        return functional.cross_entropy(self.output(x).mT, target[:, 1:], reduction="none").mean(1)

    @staticmethod
    def data(count):
        return {"source": torch.randint(30, (count, 7)), "target": torch.randint(30, (count, 6))}


class Recurrent(nn.Module):
    """It writes in place through views, and has a frozen layer, an unused one, and one without gradients."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 8).requires_grad_(False)
        self.gru = nn.GRU(8, 10, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(10, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))
        self.unused = nn.Linear(2, 2)
        self.teacher = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, series, target):
        x = self.frozen(series)
        first_two = x[:, :2]
        x[:, 0, 1::2] = 0.5
        x.transpose(1, 2)[:, 3].mul_(2)
        y = self.mlp(self.gru(x + first_two.mean(1, keepdim=True))[0][:, -1])
        with torch.no_grad():
            weight = self.teacher(y).abs().sum(1)
        return (y - target).square().mean(1) * (1 + weight) * self.log_scale.exp()

    @staticmethod
    def data(count):
        return {"series": torch.randn(count, 5, 4), "target": torch.randn(count, 3)}


class Matcher(nn.Module):
    """It runs both texts of a pair as one batch, attends with einsum, and counts its ids from 1."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(29, 12)
        self.q, self.k, self.v, self.out = (nn.Linear(12, 12) for _ in range(4))
        self.dropout = nn.Dropout(0.1)
        self.projection = nn.utils.parametrizations.weight_norm(nn.Linear(12, 5))

    def forward(self, first, second):
        u, v = self.dropout(self.embedding(torch.cat([first, second]) - 1)).chunk(2)
        q, k, values = (
            layer(x).unflatten(-1, (3, 4)) for layer, x in ((self.q, u), (self.k, v), (self.v, v))
        )
        weights = self.dropout(torch.einsum("bqhd,bkhd->bhqk", q, k).div(2).softmax(-1))
        y = self.out(torch.einsum("bhqk,bkhd->bqhd", weights, values).flatten(2))
        return functional.pairwise_distance(self.projection(y.mean(1)), self.projection(u.mean(1)))

    @staticmethod
    def data(count):
        return {"first": torch.randint(1, 30, (count, 5)), "second": torch.randint(1, 30, (count, 5))}


class CausalLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.RMSNorm(width, eps=1e-5), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(0.1)
        self.register_buffer("visible", torch.ones(32, 32).tril().view(1, 1, 32, 32))

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.norm1(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.visible[:, :, :length, :length] == 0, float("-inf"))
        y = self.dropout(scores.softmax(-1)) @ v
        x = x + self.out(y.transpose(1, 2).contiguous().view(batch, length, width))
        gate, up = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.dropout(self.down(gate * gate.sigmoid() * up))


class LanguageModel(nn.Module):
    """It returns logits, for the task causal_lm, and writes its attention out."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(260, 24)
        self.positions = nn.Parameter(torch.randn(32, 24))
        self.layers = nn.ModuleList(CausalLayer(24, 6) for _ in range(2))
        self.output = nn.Linear(24, 260)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        for layer in self.layers:
            x = layer(x)
        return self.output(x)
