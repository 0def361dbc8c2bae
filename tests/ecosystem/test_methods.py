"""Libraries that call a model's own methods run them on the graph."""

import copy
import functools

import pytest
import torch
from support import Net, assert_equal, data, never_runs, seeded
from torch import nn

import fxhooks

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning",
    "error::fxhooks.UnreachableHookWarning",
    "error::fxhooks.EagerFallbackWarning",
)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def llama(transformers):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40,
        num_hidden_layers=2,
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=None,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config).eval()


def tokens(*shape):
    return torch.randint(1, 40, shape)


def flip(_, args, output):
    return output.flip(-1)


def counter(traced, name):
    calls = []
    fxhooks.register_node_hook(traced, name, lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True},
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_generate_is_steered(llama, options):
    mask = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    prompt = {"input_ids": tokens(2, 4) * mask, "attention_mask": mask, "max_new_tokens": 12}
    plain = seeded(llama.generate, **prompt, **options)
    with llama.model.layers[0].register_forward_hook(flip):
        want = seeded(llama.generate, **prompt, **options)
    assert not torch.equal(want, plain)
    traced = fxhooks.symbolic_trace(llama, example_args=tokens(1, 3))
    with fxhooks.register_node_hook(traced, "model.layers.0.add_1", flip):
        assert_equal(seeded(traced.generate, **prompt, **options), want)
        with never_runs(llama, llama.model.layers[0]):
            assert_equal(seeded(traced.generate, **prompt, **options), want)
    assert_equal(seeded(traced.generate, **prompt, **options), plain)
    assert len(fxhooks.explain(traced).graphs) <= 6


def test_an_encoder_that_generate_calls_itself_is_steered(transformers):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 2}
    config = transformers.T5Config(vocab_size=40, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    paths = ["encoder.block.0.layer.1", "decoder.block.0.layer.2"]
    options = {
        "min_new_tokens": 4,
        "max_new_tokens": 4,
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    prompt, twin = tokens(2, 5), copy.deepcopy(model)
    traced = fxhooks.symbolic_trace(model, example_kwargs={"input_ids": prompt, "labels": prompt})
    for path in paths:
        twin.get_submodule(path).register_forward_hook(flip)
        fxhooks.register_node_hook(traced, f"{path}.add", flip)
    assert_equal(traced.generate(prompt, **options).scores, twin.generate(prompt, **options).scores)


def test_trainer_trains_and_saves(transformers, llama, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": each, "labels": each} for each in tokens(4, 6)]
    twin, traced = copy.deepcopy(llama), fxhooks.symbolic_trace(llama, example_args=tokens(1, 3))
    calls = counter(traced, "model.layers.0.add")
    options = {"use_cpu": True, "report_to": [], "optim": "sgd", "learning_rate": 0.1}
    for net in (twin, traced):
        settings = transformers.TrainingArguments(str(tmp_path), num_train_epochs=2, **options)
        trainer = transformers.Trainer(net, settings, train_dataset=rows)
        trainer.train()
    trainer.save_model()
    assert len(calls) == 2
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal(dict(loaded.state_dict()), dict(twin.state_dict()))


def test_pipeline(transformers):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    traced = fxhooks.symbolic_trace(model, example_args=tokens(1, 3))
    calls = counter(traced, "transformer.h.0.add")
    got, want = (
        transformers.pipeline("text-generation", net, tokenizer=tokenizer, device="cpu")(
            "A graph is", max_new_tokens=3, do_sample=False
        )
        for net in (traced, model)
    )
    assert got == want and len(calls) == 3


@pytest.mark.parametrize("order", ["adapt the trace", "trace the adapted"])
def test_peft(llama, order, tmp_path):
    peft = pytest.importorskip("peft")
    ids = tokens(2, 5)

    def adapt(net):
        torch.manual_seed(0)
        options = {"target_modules": ["q_proj"], "init_lora_weights": False, "r": 2}
        return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    twin = adapt(copy.deepcopy(llama))
    if order == "adapt the trace":
        traced = fxhooks.symbolic_trace(llama, example_args=ids)
        calls, net = counter(traced, "model.layers.1.add"), adapt(traced)
    else:
        net = fxhooks.symbolic_trace(adapt(llama), example_args=ids)
        calls = counter(net, "base_model.model.model.layers.1.add")

    def story(model):
        model(input_ids=ids, labels=ids).loss.backward()
        gradients = [each.grad for each in model.parameters() if each.requires_grad]
        with model.disable_adapter():
            bare = model(input_ids=ids).logits
        return gradients, bare, model.generate(input_ids=ids, max_new_tokens=3)

    assert_equal(story(net), story(twin))
    assert len(calls) == 5
    net.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            loss = self(batch).square().mean()
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("error", self.net(batch).abs().mean(), batch_size=len(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, batches = Task(), [data(), data(5, 4)]
    twin, traced = copy.deepcopy(model), fxhooks.symbolic_trace(model)
    calls = counter(traced, "net.blocks.0.add")
    options = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    for net in (twin, traced):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **options
        )
        trainer.fit(net, *[torch.utils.data.DataLoader(batches, None)] * 2)
    assert len(calls) == 4
    loaded = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_equal(dict(loaded.state_dict()), dict(twin.state_dict()))


def test_diffusers_pipeline_runs_and_saves(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=4,
    ).eval()
    traced = fxhooks.symbolic_trace(unet, example_args=(data(1, 3, 8, 8), torch.tensor(1)))
    calls = counter(traced, "conv_in")

    def sample(pipeline):
        return torch.tensor(seeded(pipeline, num_inference_steps=3, output_type="np").images)

    ours, theirs = (
        diffusers.DDIMPipeline(net, diffusers.DDIMScheduler()) for net in (traced, unet)
    )
    want = sample(theirs)
    assert_equal(sample(ours), want)
    assert len(calls) == 3
    ours.save_pretrained(tmp_path)
    loaded = diffusers.DDIMPipeline.from_pretrained(tmp_path)
    assert type(loaded.unet) is type(unet)
    assert_equal(sample(loaded), want)


@pytest.mark.parametrize("order", ["offload the trace", "offload the model", "trace the offloaded"])
def test_offloading(llama, order):
    accelerate = pytest.importorskip("accelerate")
    ids, offload = tokens(2, 5), functools.partial(accelerate.cpu_offload, execution_device="cpu")
    with llama.model.layers[0].register_forward_hook(flip):
        want = llama.generate(ids, max_new_tokens=3)
    if order == "trace the offloaded":
        offload(llama)
    traced = fxhooks.symbolic_trace(llama, example_args=ids)
    if order != "trace the offloaded":
        offload(traced if order == "offload the trace" else llama)
    assert isinstance(llama.lm_head.weight, nn.Parameter) and llama.lm_head.weight.is_meta
    with fxhooks.register_node_hook(traced, "model.layers.0.add_1", flip):
        assert_equal(traced.generate(ids, max_new_tokens=3), want)
