"""Models from transformers and PEFT: training, ``generate`` and ``save_pretrained``."""

import contextlib
import tempfile

import pytest
import torch
import torch.distributed as dist

import distopt
from tests.ranks import Cases
from tests.stage3.support import DIFFERENT_CALLS, assert_equal, gathered, whole
from tests.zero.support import STAGES, adamw, assert_close, assert_same, both

pytestmark = pytest.mark.slow
case = Cases(2)

VOCABULARY = 29
SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}


# The imports take seconds, so only the ranks that need them pay for them.
def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 12, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(**sizes, **no_dropout, **SPECIAL_TOKENS, initializer_range=0.3)
    return GPT2LMHeadModel(config)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        **sizes, **heads, **SPECIAL_TOKENS, vocab_size=VOCABULARY, initializer_range=0.3
    )
    return LlamaForCausalLM(config)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"]
    )
    return get_peft_model(llama(), config)


MODELS = {"gpt2": gpt2, "llama": llama, "lora": lora}


def tokens(step, rank):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(1, VOCABULARY, (2, 5), generator=generator).to(distopt.device())


def train(side, steps=range(2)):
    def loss(step, rank):
        # With labels=, transformers would round the logits to float32.
        given = tokens(step, rank)
        logits = side.model(input_ids=given, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, given[:, 1:])

    for step in steps:
        side.mean(lambda rank, step=step: loss(step, rank)).backward()
        side.finish_step()


def trained(name, stage):
    sides = both(MODELS[name], stage=stage, bucket_mb=0.004)
    for side in sides:
        train(side)
    return sides


def generate(side, length=4, **options):
    prompt = tokens(9, distopt.rank())
    return side.model.generate(input_ids=prompt, max_new_tokens=length, **options)


@case.pairs(name=MODELS, stage=STAGES, reentrant=[None, False, True])
def test_training_matches_one_process(name, stage, reentrant):
    zero, plain = both(MODELS[name], adamw, stage=stage, bucket_mb=0.004)
    if reentrant is not None:
        zero.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        zero.model.enable_input_require_grads()
    first_mlp = next(m for name, m in zero.model.named_modules() if name.endswith(".0.mlp"))
    calls = []
    first_mlp.register_forward_pre_hook(lambda *_: calls.append(whole(zero.model)))
    train(zero)
    train(plain)
    assert_same(zero, plain)
    assert len(calls) == (2 if reentrant is None else 4)
    assert any(".1." in name for names in calls for name in names) == (stage < 3)


@case(name=["gpt2", "lora"], dtype=[None, torch.bfloat16])
def test_checkpointing_in_16_bits_matches_unsharded_weights(name, dtype):
    sides = [both(MODELS[name], precision=torch.float32, stage=s, dtype=dtype)[0] for s in (0, 3)]
    for side in sides:
        side.model.gradient_checkpointing_enable({"use_reentrant": False})
        given = tokens(0, distopt.rank())
        with torch.autocast(distopt.device().type, torch.bfloat16, enabled=dtype is None):
            loss = side.model(input_ids=given, labels=given, use_cache=False).loss
        loss.backward()
        side.finish_step()
    assert_same(*sides)


def check_saved_folder(name, folder, plain):
    if name == "lora":
        from peft import PeftModel

        torch.manual_seed(0)
        loaded = PeftModel.from_pretrained(llama().double(), folder)
    else:
        loaded = type(plain.model).from_pretrained(folder, dtype=torch.float64)
    assert_close(loaded.state_dict(), plain.model.state_dict())


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as mine:
        folders = [mine]
        dist.broadcast_object_list(folders)
        yield folders[0]
        dist.barrier()


@case(name=MODELS, stage=STAGES)
def test_all_ranks_generate_and_save_together(name, stage):
    zero, plain = trained(name, stage)
    assert_equal(generate(zero), generate(plain))
    with shared_folder() as folder:
        zero.model.save_pretrained(folder, is_main_process=distopt.rank() == 0)
        dist.barrier()
        check_saved_folder(name, folder, plain)
    for side in (zero, plain):
        train(side, [2])
    assert_same(zero, plain)


@case.pairs(name=MODELS, stage=STAGES, inside_gathered=[False, True])
def test_rank_0_generates_and_saves_alone(name, stage, inside_gathered):
    zero, plain = trained(name, stage)
    refused = stage == 3 and not inside_gathered
    with (
        pytest.raises(RuntimeError, match=DIFFERENT_CALLS) if refused else contextlib.nullcontext()
    ):
        with gathered(zero if inside_gathered else plain), tempfile.TemporaryDirectory() as folder:
            if distopt.rank() == 0:
                zero.model.save_pretrained(folder)
                check_saved_folder(name, folder, plain)
                assert_equal(generate(zero), generate(plain))
        for side in (zero, plain):
            train(side, [2])
        assert_same(zero, plain)


@case(name=["gpt2", "lora"])
def test_ranks_that_generate_to_different_lengths(name):
    zero, plain = trained(name, 3)
    length = 2 + 3 * distopt.rank()
    expected = generate(plain, length)
    with zero.optimizer.gathered():
        assert_equal(generate(zero, length), expected)
    assert_equal(generate(zero, length, synced_gpus=True), expected)
    with pytest.raises(RuntimeError, match=DIFFERENT_CALLS):
        assert_equal(generate(zero, length), expected)
        train(zero, [2])


@case(stage=STAGES)
def test_an_adapter_is_switched_off_and_merged(stage):
    def logits(model):
        with torch.no_grad():
            return model(input_ids=tokens(5, 0)).logits

    zero, plain = trained("lora", stage)
    with zero.model.disable_adapter(), plain.model.disable_adapter():
        assert_close(logits(zero.model), logits(plain.model))
    for side in (zero, plain):
        train(side, [2])
    merged = zero.optimizer.unwrap().merge_and_unload()
    assert_close(merged.state_dict(), plain.model.merge_and_unload().state_dict())


@case(stage=STAGES)
def test_safetensors_saves_and_loads_a_tied_model(stage):
    from safetensors.torch import load_model, save_model

    zero, plain = trained("gpt2", stage)
    with tempfile.TemporaryDirectory() as folder:
        save_model(zero.model, f"{folder}/outside")
        with zero.optimizer.gathered():
            save_model(zero.model, f"{folder}/inside")
        train(zero, [2])
        for file in ("outside", "inside"):
            for model in (gpt2().double(), zero.model):
                load_model(model, f"{folder}/{file}")
                assert_close(model.state_dict(), plain.model.state_dict())


ARCHITECTURES = {
    "gpt2": {"n_embd": 8, "n_layer": 3, "n_head": 2},
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2},
    **dict.fromkeys(
        ["llama", "bert", "mixtral", "mamba"],
        {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "num_key_value_heads": 2},
    ),
}


@case(name=ARCHITECTURES)
def test_init_gives_the_models_own_initialisation(name):
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(
        name, vocab_size=VOCABULARY, **SPECIAL_TOKENS, **ARCHITECTURES[name]
    )
    plain = AutoModel.from_config(config).to(distopt.device())
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    torch.manual_seed(3)
    plain.apply(plain._init_weights)
    torch.manual_seed(3 + distopt.rank())
    distopt.ZeroOptimizer(model, adamw(model), stage=3, init=model._init_weights)
    assert_equal(model.state_dict(), plain.state_dict())
    assert_equal(dict(model.named_buffers()), dict(plain.named_buffers()))
