"""torchvision's ResNet-50, with each convolution, its batch norm, the residual and the ReLU as one kernel.

The weights are random. Needs torchvision. `--batch 128 --time` also times it against eager and compiled PyTorch.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
import torchvision

import cutlass_ops as ops


def normed(accum, scale, shift):
    return accum * scale + shift


def rectified(accum, scale, shift):
    return F.relu(normed(accum, scale, shift))


def joined(accum, scale, shift, residual):
    return F.relu(normed(accum, scale, shift) + residual)


PLANS = {epilogue: ops.Conv2d(epilogue=epilogue) for epilogue in (normed, rectified, joined)}


class FusedResNet:
    def __init__(self, model):
        self.model, self.folded = model, {}
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                scale = norm.weight.float() * (norm.running_var.float() + norm.eps).rsqrt()
                shift = norm.bias - norm.running_mean * scale
                self.folded[norm] = {"scale": scale[:, None, None], "shift": shift[:, None, None]}

    def __call__(self, x, call=ops.Conv2d.run):
        def layer(epilogue, x, conv, norm, **operands):
            geometry = {"stride": conv.stride, "padding": conv.padding}
            return call(PLANS[epilogue], x, conv.weight, **geometry, **self.folded[norm], **operands)

        model = self.model
        x = model.maxpool(layer(rectified, x, model.conv1, model.bn1))
        for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
            residual = layer(normed, x, *block.downsample) if block.downsample else x
            x = layer(rectified, x, block.conv1, block.bn1)
            x = layer(rectified, x, block.conv2, block.bn2)
            x = layer(joined, x, block.conv3, block.bn3, residual=residual)
        return model.fc(x.mean((2, 3)))

    def compile(self, x):
        """Builds all the layers' kernels at once. The first call would build them one by one."""
        programs = []

        def lower(plan, x, weight, stride, padding, **operands):
            programs.append(plan.lower(x, weight, stride=stride, padding=padding, **operands))
            return F.conv2d(x, weight, stride=stride, padding=padding)  # Only its shape is used.

        self(x, lower)
        ops.par_compile(programs)


def random_model(images):
    """With batch norms that fit its activations, and small residual branches, as training leaves them."""
    model = torchvision.models.resnet50().to(images.device, memory_format=torch.channels_last).requires_grad_(False)
    for name, norm in model.named_modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = None
            norm.weight.uniform_(0.5, 1.5).mul_(0.2 if name.endswith("bn3") else 1)
            norm.bias.normal_(0, 0.2)
    model(images)
    return model.eval().half()


def milliseconds(network, x):
    """For one replay of a CUDA graph, which leaves out the host's time."""
    for _ in range(3):
        network(x)
    graph, start, end = torch.cuda.CUDAGraph(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        network(x)
    start.record()
    for _ in range(50):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()

    x = torch.randn(options.batch, 224, 224, 3, device="cuda", dtype=torch.float16).permute(0, 3, 1, 2)
    model = random_model(x.float())
    fused = FusedResNet(model)
    fused.compile(x)

    expected = copy.deepcopy(model).double()(x.double())
    ours, theirs = ((network(x) - expected).norm() / expected.norm() for network in (fused, model))
    assert ours < min(2 * theirs, 1e-2)
    print(f"relative error of the logits against float64: {ours:.1e}; PyTorch in float16 has {theirs:.1e}")
    if options.time:
        torch.backends.cudnn.benchmark = True
        for name, network in {"cutlass_ops": fused, "eager": model, "torch.compile": torch.compile(model)}.items():
            print(f"{name}: {milliseconds(network, x):.2f} ms")


if __name__ == "__main__":
    main()
