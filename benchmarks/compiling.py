"""Hooks at compiled speed: ``fxhooks.compile`` beside eager and ``torch.compile``, with Inductor.

    python benchmarks/compiling.py [--seconds 5] [--device cuda] [--mode reduce-overhead] [job ...]

Each contender has its own copy of the model. Compilation is not timed. The pretrained jobs
download distilgpt2 and timm's ResNet-18.
"""

import argparse
import copy

import torch
import transformers
from measuring import interleave, keep_freed_memory, milliseconds, ratio
from models import tiny_llama
from torch.testing import assert_close

import fxhooks

EAGER, STOCK, BARE, OURS = "eager", "torch.compile", "torch.compile, no hook", "fxhooks.compile"
SETTINGS = argparse.Namespace(device="cpu", mode=None)  # the command line fills it in


def llama_model():
    return tiny_llama(6, num_key_value_heads=2, pad_token_id=0, eos_token_id=None)


def contenders(model, paths, hook, names, value=None):
    """The model under each of these names, with the hook on each path.

    With ``value``, ours has a node hook on the value of that name, which is the module's output.
    """
    made = {}
    for name in names:
        net = copy.deepcopy(model).to(SETTINGS.device)
        if name in (STOCK, BARE):
            net.forward = torch.compile(net.forward, mode=SETTINGS.mode)
        made[name] = fxhooks.compile(net, mode=SETTINGS.mode) if name == OURS else net
        for path in paths if name != BARE else ():
            if name == OURS and value:
                fxhooks.register_node_hook(made[name], f"{path}.{value}", hook)
            else:
                net.get_submodule(path).register_forward_hook(hook)
    return made


def calls(nets, run, **tolerance):
    """A function to time for each contender, once all are seen to give eager's result."""
    expected = run(nets[EAGER])
    for net in nets.values():
        assert_close(run(net), expected, **(tolerance or {"rtol": 1e-3, "atol": 1e-3}))
    finish = torch.get_device_module(SETTINGS.device).synchronize
    return {name: lambda net=net: (run(net), finish()) for name, net in nets.items()}


@torch.compiler.disable  # or Dynamo would turn the NumPy in it into PyTorch
def numpy_hook(module, args, output):
    numpy_hook.last = output.cpu().numpy().std()


def recording_hook(module, args, output):
    recording_hook.last = output


def llama(value=None):
    """Tiny 6-layer Llama, one hook that calls NumPy"""
    names = (EAGER, STOCK, BARE, OURS)
    nets = contenders(llama_model(), ["model.layers.3"], numpy_hook, names, value)
    ids = torch.randint(1, 256, (1, 16), device=SETTINGS.device)
    return calls(nets, torch.no_grad()(lambda net: net(ids).logits))


def llama_value():
    """The same, with a node hook on the layer's last addition"""
    return llama("add_1")


def generate():
    """The module hook, with `generate` for 16 tokens"""
    nets = contenders(llama_model(), ["model.layers.3"], numpy_hook, (EAGER, OURS))
    ids = torch.randint(1, 256, (1, 8), device=SETTINGS.device)
    return calls(nets, lambda net: net.generate(ids, max_new_tokens=16, do_sample=False))


def distilgpt2():
    """Pretrained distilgpt2, hooks on 3 blocks"""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    paths = [f"transformer.h.{index}" for index in (0, 2, 4)]
    nets = contenders(model, paths, recording_hook, (EAGER, BARE, OURS))
    ids = torch.randint(1, 50000, (1, 32), device=SETTINGS.device)
    return calls(nets, torch.no_grad()(lambda net: net(ids).logits))


def resnet():
    """Pretrained ResNet-18, hooks on 3 blocks"""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    nets = contenders(
        model, ["layer1.1", "layer2.1", "layer3.1"], recording_hook, (EAGER, BARE, OURS)
    )
    images = torch.randn(1, 3, 224, 224, device=SETTINGS.device)
    return calls(nets, torch.no_grad()(lambda net: net(images)))


def distillation(value=None):
    """A distillation step on a tiny ViT, with a loss on 3 features"""
    import timm

    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 6, "num_heads": 2}
    model, features = timm.models.VisionTransformer(num_classes=10, **sizes), []
    paths = ["blocks.1", "blocks.3", "blocks.5"]
    nets = contenders(model, paths, lambda m, a, out: features.append(out), (EAGER, OURS), value)
    images = torch.randn(4, 3, 32, 32, device=SETTINGS.device)
    targets = torch.randn(3, 4, 17, 32, device=SETTINGS.device)

    def step(net):
        features.clear()
        loss = net(images).square().mean() + (torch.stack(features) - targets).square().mean()
        return torch.autograd.grad(loss, list(net.parameters()))

    return calls(nets, step, rtol=1e-4, atol=1e-5)


def distillation_values():
    """The same, with node hooks on the blocks' last additions"""
    return distillation("add_1")


def compilations_for_another_hook():
    compiled = []
    fast = fxhooks.compile(llama_model(), backend=lambda gm, _: compiled.append(gm) or gm)
    layer, ids = fast.model.layers[3], torch.randint(1, 256, (1, 16))
    layer.register_forward_hook(recording_hook)
    fast(ids)
    compiled.clear()
    layer.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    fast(ids)
    return len(compiled)


_JOBS = (llama, llama_value, generate, distilgpt2, resnet, distillation, distillation_values)
JOBS = {job.__name__: job for job in _JOBS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--device")
    parser.add_argument("--mode", help="of torch.compile")
    options = parser.parse_args(namespace=SETTINGS)
    keep_freed_memory()
    torch.set_num_threads(1)
    print(f"| Job | {EAGER}, ms | To {EAGER} | To {STOCK} | To {BARE} |\n|---|---|---|---|---|")
    for name in options.jobs:
        torch.manual_seed(0)
        torch.compiler.reset()
        times = interleave(JOBS[name](), options.seconds)
        cells = [ratio(times, OURS, peer) for peer in (EAGER, STOCK, BARE)]
        print(
            "|",
            " | ".join([JOBS[name].__doc__, milliseconds(times, EAGER), *cells]),
            "|",
            flush=True,
        )
    print(f"\nGraphs compiled for another hook at a cut: {compilations_for_another_hook()}")


if __name__ == "__main__":
    main()
