"""`every_step`, and what becomes of a call that cannot be repeated."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitmend
from forms import library
from support import flip

PROMPT = torch.tensor([[1, 5, 9, 13]])
TOKENS = 12


@pytest.fixture
def llama():
    transformers = library("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, **options):
    lengths = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    return model.generate(input_ids=PROMPT, pad_token_id=0, **lengths, **options)[0].tolist()


def flip_once(model, after, module=None):
    """Flips a bit of the output layer when `module` has run so often. Returns the calls so far."""
    calls, places = [], itertools.count(7 * 64, 65)

    def count(*_):
        calls.append(None)
        if len(calls) == after:
            # Other elements each time, or the guard would take them for stuck cells.
            flip(model.lm_head.weight, next(places))
            flip(model.lm_head.weight, next(places))

    (module or model.lm_head).register_forward_hook(count)
    return calls


class Streamer:
    def __init__(self):
        self.tokens = []

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        pass


def with_lora(model):
    peft = library("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    return peft.get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("error:bitmend")
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
def test_a_flip_between_two_tokens_spoils_no_token(llama, wrap):
    model = wrap(llama)
    clean, calls = generate(model), flip_once(llama, after=3)
    guard = bitmend.protect(model, recheck=False)
    assert generate(model) != clean and guard.stats.scans == 1
    guard.scan()
    calls.clear()
    assert bitmend.protect(model, recheck=False, every_step=True) is guard
    with pytest.raises(bitmend.IntegrityError, match="not run again") as caught:
        generate(model, streamer=(streamer := Streamer()))
    assert caught.value.retryable and streamer.tokens == clean
    assert (guard.stats.scans, guard.stats.repaired) == (3 + TOKENS, 4)
    model(PROMPT)
    assert guard.stats.scans == 4 + TOKENS


@pytest.mark.parametrize("every_step", [False, True])
def test_by_default_a_spoilt_generate_is_never_returned(llama, every_step):
    clean, calls = generate(llama), flip_once(llama, after=3, module=llama.model.norm)
    bitmend.protect(llama, every_step=every_step)
    with pytest.raises(bitmend.IntegrityError, match="hooks would fire twice"):
        generate(llama)
    assert len(calls) == (3 if every_step else TOKENS) and generate(llama) == clean


@pytest.mark.parametrize("after", [1, 2, 3, 4])
def test_the_share_rotates_over_the_steps(llama, after):
    calls, found = flip_once(llama, after), []
    bitmend.protect(
        llama, every_step=True, scan_fraction=1 / 4, on_event=lambda _: found.append(len(calls))
    )
    with pytest.raises(bitmend.IntegrityError):
        generate(llama)
    assert len(found) == 2 and after < found[0] <= after + 4


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
def test_threads_count_their_own_steps(llama, wrap):
    model = wrap(llama)
    clean, guard = generate(model), bitmend.protect(model, every_step=True)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate, [model] * 4)) == [clean] * 4
    # Each of two threads may share the other's scans.
    assert 4 * (1 + TOKENS) <= guard.stats.scans <= 8 * (1 + TOKENS)


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_step_that_fails_holds_up_no_update(llama, wrap, error):
    def fail(*_):
        raise error

    guard = bitmend.protect(model := wrap(llama), every_step=True)
    with llama.lm_head.register_forward_hook(fail), pytest.raises(error):
        generate(model)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(guard.reseal).result(timeout=60)


def test_a_compiled_forward_is_scanned_at_each_step(net, x):
    net.forward = torch.compile(net.forward, backend="eager", fullgraph=True)
    guard = bitmend.protect(net, every_step=True)
    net.generate(x, steps=3)
    assert guard.stats.scans == 2 * (1 + 3)


def test_a_generate_without_steps_is_said_so(net, x):
    net.generate = lambda x: net.conv(x)
    bitmend.protect(net, every_step=True)
    with pytest.warns(UserWarning, match="every_step has no effect"):
        net.generate(x)


@pytest.mark.parametrize("every_step", [False, True])
def test_recheck_runs_a_plain_generate_again(llama, every_step):
    clean, calls = generate(llama), flip_once(llama, after=3, module=llama.model.norm)
    bitmend.protect(llama, recheck=True, every_step=every_step)
    assert generate(llama) == clean
    assert len(calls) == TOKENS + (3 if every_step else TOKENS)


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
def test_a_spoilt_token_is_not_streamed(llama, wrap):
    model, streamer = wrap(llama), Streamer()
    clean = generate(model)
    flip_once(llama, after=3, module=llama.model.norm)
    bitmend.protect(model, every_step=True)
    with pytest.raises(bitmend.IntegrityError, match=r"not run again.*Streamer") as caught:
        generate(model, streamer=streamer)
    assert caught.value.retryable and streamer.tokens == clean[: PROMPT.numel() + 2]
    assert generate(model, streamer=Streamer()) == clean


@pytest.mark.parametrize("call", [generate, lambda model, **cache: model(PROMPT, **cache)])
def test_a_call_with_the_callers_cache_is_not_run_again(llama, call):
    cache = library("transformers").DynamicCache()
    call(llama, past_key_values=(once := copy.deepcopy(cache)))
    flip_once(llama, after=1, module=llama.model.norm)
    bitmend.protect(llama, recheck=True)
    with pytest.raises(bitmend.IntegrityError, match=r"not run again.*DynamicCache"):
        call(llama, past_key_values=cache)
    assert cache.get_seq_length() == once.get_seq_length()


@pytest.mark.parametrize(
    ("argument", "why"),
    [(lambda: [torch.ones(4)], "a tensor"), (lambda: iter([torch.ones(4)]), "list_iterator")],
)
def test_nor_is_one_that_uses_up_its_input(argument, why):
    class Consuming(nn.Linear):
        def forward(self, inputs):
            flip(self.weight)
            return [super(Consuming, self).forward(x.mul_(2)) for x in inputs]

    bitmend.protect(model := Consuming(4, 4), recheck=True)
    with pytest.raises(bitmend.IntegrityError, match=f"not run again.*{why}"):
        model(argument())


def test_a_pipeline_guards_its_model(llama):
    transformers, tokenizers = library("transformers"), library("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    pipeline = transformers.pipeline("text-generation", llama, tokenizer=tokenizer, device="cpu")

    def answer():
        return pipeline("w5", max_new_tokens=4, do_sample=False, pad_token_id=0)

    clean, guard = answer(), bitmend.protect(pipeline)
    bitmend.inject(pipeline, "flips=8,bits=30,tensors=lm_head.weight", seed=0)
    assert answer() == clean and guard.stats.repaired == 8
    assert bitmend.protect(llama) is guard
