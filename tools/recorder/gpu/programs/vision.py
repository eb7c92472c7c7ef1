"""Image and video models."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from tools.recorder.gpu.programs.training import ADAMW, BF16, FP16, FUSED, SGD, trainer


def image_model(name):
    if callable(name):
        return name()
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name[5:])
    import torchvision

    plain = {"weights_backbone": None} if name.startswith(("deeplab", "fcn")) else {}
    return torchvision.models.get_model(name, **plain)


def classifier(
    name,
    *shape,
    channels_last=False,
    inference_dtype=None,
    benchmark=False,
    compile=None,
    optimizer=SGD,
    **options,
):
    torch.backends.cudnn.benchmark = benchmark
    layout = {"memory_format": torch.channels_last} if channels_last else {}
    model = image_model(name).to("cuda", inference_dtype, **layout)
    x = torch.randn(shape, device="cuda", dtype=inference_dtype).to(**layout)
    forward = torch.compile(model, mode=compile) if compile else model
    if inference_dtype:
        model.eval()
        return torch.inference_mode()(lambda: forward(x).argmax(1))

    def loss():
        out = forward(x)
        out = out["out"] if isinstance(out, dict) else out
        return F.cross_entropy(out, torch.randint(2, (len(out), *out.shape[2:]), device="cuda"))

    return trainer(model, loss, optimizer, **options)


def detector(name, batch):
    import torchvision

    model = torchvision.models.get_model(name, weights_backbone=None).cuda()
    pictures = list(torch.rand(batch, 3, 600, 800, device="cuda"))
    boxes = torch.tensor([[20.0, 30, 300, 400], [350, 100, 700, 500]], device="cuda")
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 2], device="cuda")}] * batch
    return trainer(model, lambda: sum(model(pictures, targets).values()), partial(SGD, lr=1e-6))


class UNet(nn.Module):
    def __init__(self, dims, widths, norm):
        super().__init__()
        conv, up = getattr(nn, f"Conv{dims}d"), getattr(nn, f"ConvTranspose{dims}d")

        def block(a, b):
            return nn.Sequential(
                conv(a, b, 3, padding=1),
                norm(b),
                nn.SiLU(),
                conv(b, b, 3, padding=1),
                norm(b),
                nn.SiLU(),
            )

        self.pool = getattr(nn, f"MaxPool{dims}d")(2)
        self.down = nn.ModuleList(block(a, b) for a, b in pairwise([3, *widths]))
        self.up = nn.ModuleList(up(b, a, 2, 2) for a, b in pairwise(widths))
        self.merge = nn.ModuleList(block(2 * a, a) for a in widths[:-1])
        self.head = conv(widths[0], 4, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(self.pool(skips[-1]) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


PROGRAMS = {
    "resnet50_fp32": partial(classifier, "resnet50", 64, 3, 224, 224),
    "resnet50_amp_last": partial(
        classifier, "resnet50", 256, 3, 224, 224, channels_last=True, autocast=FP16
    ),
    "resnet50_benchmark": partial(
        classifier, "resnet50", 64, 3, 224, 224, benchmark=True, autocast=FP16
    ),
    "resnet50_inference": partial(classifier, "resnet50", 128, 3, 224, 224, inference_dtype=FP16),
    "resnet18_small_images": partial(classifier, "resnet18", 128, 3, 32, 32),
    "vgg16_fp32": partial(classifier, "vgg16", 32, 3, 224, 224),
    "vgg16_inference": partial(classifier, "vgg16", 16, 3, 224, 224, inference_dtype=torch.float32),
    "mobilenet_v3_amp": partial(classifier, "mobilenet_v3_large", 256, 3, 224, 224, autocast=FP16),
    "convnext_tiny_bf16": partial(
        classifier,
        "convnext_tiny",
        128,
        3,
        224,
        224,
        channels_last=True,
        autocast=BF16,
        optimizer=ADAMW,
    ),
    "vit_b16_bf16": partial(
        classifier, "vit_b_16", 128, 3, 224, 224, autocast=BF16, optimizer=FUSED
    ),
    "swin_t_fp32": partial(classifier, "swin_t", 64, 3, 224, 224, optimizer=ADAMW),
    "deeplab_v3_amp": partial(classifier, "deeplabv3_resnet50", 8, 3, 512, 512, autocast=FP16),
    "video_r3d_fp32": partial(classifier, "r3d_18", 16, 3, 16, 112, 112),
    "efficientnet_v2_bf16": partial(
        classifier, "timm/efficientnetv2_rw_s", 64, 3, 288, 288, channels_last=True, autocast=BF16
    ),
    "unet_2d_fp32": partial(
        classifier,
        partial(UNet, 2, [64, 128, 256, 512], nn.BatchNorm2d),
        8,
        3,
        256,
        256,
        optimizer=ADAMW,
    ),
    "unet_3d_amp": partial(
        classifier,
        partial(UNet, 3, [32, 64, 128], nn.InstanceNorm3d),
        2,
        3,
        96,
        96,
        96,
        autocast=FP16,
    ),
    "faster_rcnn": partial(detector, "fasterrcnn_resnet50_fpn", 4),
    "compiled_resnet18": partial(
        classifier,
        "resnet18",
        256,
        3,
        224,
        224,
        channels_last=True,
        autocast=BF16,
        compile="default",
    ),
}
