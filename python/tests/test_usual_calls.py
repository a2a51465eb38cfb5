"""Usual calls of real libraries, on tiny random models: each is right after a flip, or raises."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import bitmend
from forms import library
from support import differences, flip, python, snapshot

slow = pytest.mark.slow
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}
IMAGE = torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)
TOKENS = torch.tensor([[1, 5, 9, 13]])
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def clip():
    transformers = library("transformers")
    text = SMALL | {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 13}
    vision = SMALL | {"image_size": 32, "patch_size": 16}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    return model, [
        lambda: model.get_image_features(IMAGE).pooler_output,
        lambda: model.get_text_features(input_ids=TOKENS).pooler_output,
        lambda: model(TOKENS, IMAGE).logits_per_image,
        lambda: model.vision_model(pixel_values=IMAGE).last_hidden_state,
    ]


def llama():
    transformers = library("transformers")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **SMALL))
    return model, [
        lambda: model(TOKENS).logits,
        lambda: model.model(TOKENS).last_hidden_state,
        lambda: model.get_input_embeddings()(TOKENS),
        lambda: torch.stack(model.generate(TOKENS, pad_token_id=0, **GREEDY, **LOGITS).logits),
    ]


def whisper():
    transformers = library("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    tokens = dict.fromkeys(("pad", "bos", "eos", "decoder_start"), 1)
    config = transformers.WhisperConfig(
        **{"vocab_size": 64, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 16},
        **{f"{key}_token_id": token for key, token in tokens.items()},
        **sizes,
        begin_suppress_tokens=None,
    )
    model, audio = transformers.WhisperForConditionalGeneration(config), IMAGE[:, 0, :8]
    return model, [
        lambda: model.get_encoder()(audio).last_hidden_state,
        lambda: torch.stack(model.generate(audio, **GREEDY, **LOGITS).logits),
    ]


def vit():
    model = library("timm").create_model("test_vit", img_size=32, depth=1)
    features = torch.linspace(-1, 1, 5 * model.embed_dim).reshape(1, 5, -1)
    return model, [
        lambda: model(IMAGE),
        lambda: model.forward_features(IMAGE),
        lambda: model.forward_head(features),
        lambda: model.forward_intermediates(IMAGE, intermediates_only=True)[-1],
    ]


def open_clip():
    vision = {"image_size": 32, "patch_size": 16, "width": 32, "head_width": 16, "layers": 1}
    text = {"context_length": 4, "vocab_size": 64, "width": 32, "heads": 2, "layers": 1}
    model = library("open_clip").CLIP(16, vision, text)
    return model, [
        lambda: model.encode_image(IMAGE),
        lambda: model.encode_text(TOKENS),
        lambda: model.visual(IMAGE),
    ]


def vae():
    model = library("diffusers").AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    latents = IMAGE.reshape(1, 4, 24, 32)[..., :8, :8]
    return model, [
        lambda: model.decode(latents).sample,
        lambda: model.encode(IMAGE).latent_dist.mean,
    ]


def unet():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    model = library("diffusers").UNet2DModel(**blocks, **sizes)
    return model, [lambda: model(IMAGE[..., :8, :8], 3).sample]


class FlipAtFirstUse(TorchFunctionMode):
    """Strikes the first matrix or kernel that a call computes with, after the scan ahead of it."""

    def __init__(self, bit=None):
        super().__init__()
        self.bit, self.struck = bit, None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        uses = (nn.functional.linear, nn.functional.conv1d, nn.functional.conv2d)
        if self.struck is None and func in (*uses, nn.functional.embedding):
            # The first token's row, or the first element.
            row = int(args[0].flatten()[0]) if func not in uses else 0
            self.struck = args[1], row * args[1].shape[1]
            flip(*self.struck, self.bit)
        return func(*args, **(kwargs or {}))


MODELS = [clip, llama, vit, open_clip, vae]


@pytest.mark.parametrize("make", [*MODELS, *(pytest.param(m, marks=slow) for m in (whisper, unet))])
@torch.no_grad()
def test_each_usual_call_is_right_after_a_flip_before_it_or_during_it(make):
    model, calls = make()
    kept = snapshot(model.eval())
    for call in calls:
        clean = call()
        with FlipAtFirstUse() as mode:
            assert not torch.equal(call(), clean)
        flip(*mode.struck)
        with bitmend.protect(model) as guard:
            call()
            flip(*mode.struck)
            assert torch.equal(call(), clean)
            with FlipAtFirstUse():
                assert torch.equal(call(), clean)
            assert guard.stats.repaired == 2 and not differences(model, kept)


@torch.no_grad()
def test_a_feature_hook_fires_once():
    (model, [call, *_]), features = vit(), []
    model.eval().blocks[0].register_forward_hook(lambda _m, _x, output: features.append(output))
    clean = call()
    bitmend.protect(model)
    flip(model.patch_embed.proj.weight)
    assert torch.equal(call(), clean) and torch.equal(*features)
    with FlipAtFirstUse(), pytest.raises(bitmend.IntegrityError, match="hooks"):
        call()
    assert len(features) == 3


@torch.no_grad()
def test_a_cache_is_advanced_once_and_sampling_keeps_to_its_seed():
    model, _ = llama()
    cache = model.eval()(TOKENS).past_key_values
    clean = model(TOKENS[:, :1], past_key_values=copy.deepcopy(cache)).logits
    bitmend.protect(model)
    flip(model.lm_head.weight)
    assert torch.equal(model(TOKENS[:, :1], past_key_values=cache).logits, clean)
    with FlipAtFirstUse(), pytest.raises(bitmend.IntegrityError, match="DynamicCache"):
        model(TOKENS[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == 6

    def sample():
        return model.generate(TOKENS, do_sample=True, max_new_tokens=3, pad_token_id=0)

    sample()
    with FlipAtFirstUse(bit=0), pytest.raises(bitmend.IntegrityError, match="random numbers"):
        sample()


def test_resizing_the_embeddings_is_an_update_and_no_forward():
    model, [call, *_] = llama()
    guard = bitmend.protect(model.eval())
    with guard.updating():
        model.resize_token_embeddings(72, mean_resizing=False)
    model.resize_token_embeddings(80, mean_resizing=False)
    assert guard.stats.scans == 0
    with pytest.raises(bitmend.WeightsChanged):
        call()
    guard.accept()
    model.get_input_embeddings().weight.data[79] = 0.01
    guard.accept()
    assert call().shape[-1] == 80 and (model.get_input_embeddings().weight[79] == 0.01).all()


@slow
def test_ultralytics_is_told_a_recipe_that_works(tmp_path, monkeypatch):
    if not python("import importlib.util as u; print(u.find_spec('ultralytics') or '', end='')"):
        pytest.skip("needs ultralytics")
    # It would otherwise probe the network, report its use, look for updates and install packages.
    # It also patches torch, so it gets a process of its own.
    quiet = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": os.fspath(tmp_path)}
    for name, value in (quiet | {"ULTRALYTICS_SKIP_REQUIREMENTS_CHECKS": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    python("""
        import warnings, pytest, torch, bitmend, ultralytics
        from support import flip

        assert not ultralytics.utils.ONLINE
        ultralytics.settings.update(sync=False)
        model, image = ultralytics.YOLO("yolov8n.yaml"), torch.rand(1, 3, 64, 64)

        def answer():
            return model.predict(image, conf=1e-9, verbose=False)[0].boxes.data

        def strike():
            flip(model.predictor.model.model.model[-1].cv3[0][-1].bias)

        clean = answer()
        strike()
        assert not torch.equal(answer(), clean)
        model.predictor = None
        with bitmend.protect(model.model.eval()), pytest.warns(UserWarning, match="not guarded"):
            answer()

        with pytest.raises(ValueError, match="fused copy") as caught:
            bitmend.protect(model)
        exec(str(caught.value).partition("copy: ")[2])
        for _ in range(2):
            model.predictor = None
            assert torch.equal(answer(), clean)
            strike()
            assert torch.equal(answer(), clean)
    """)
