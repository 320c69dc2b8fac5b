"""A config as people save it gives the clean file's result, or an error that says where."""

import argparse
import codecs
import json

import pytest
import torch

from distopt.engine.config import Config
from distopt.engine.precision import weights_dtype, wire_dtype

KEYS = {
    "train_batch_size": 12,
    "optimizer": {"type": "Adam", "params": {"lr": 0.001}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 1000}},
    "bf16": {"enabled": True},
    "communication_data_type": "bf16",
    "zero_optimization": {
        "stage": 1,
        "reduce_bucket_size": 500000000,
        "offload_optimizer": {"device": "cpu"},
    },
    "tensorboard": {"job_name": "größe"},
}
TEXT = json.dumps(KEYS, indent=2, ensure_ascii=False)


def edited(old, new):
    assert TEXT.count(old) == 1
    return TEXT.replace(old, new).encode()


@pytest.fixture
def load(tmp_path):
    def from_bytes(data):
        (tmp_path / "ds config.json").write_bytes(data)
        return Config.load(tmp_path / "ds config.json")

    return from_bytes


FORMS = {
    **{name: TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")},
    "utf-16-be with a BOM": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "5e8": edited("500000000", "5e8"),
    "12.0": edited("12", "12.0"),
    "1E3": edited("1000", "1E3"),
    "quoted integer": edited("12", '"12"'),
    "quoted rate": edited("0.001", '"1e-3"'),
    "quoted switch": edited("true", '"true"'),
    "long dtype": edited(': "bf16"', ': "torch.BFloat16"'),
    "capitals": edited('"cpu"', '"CPU"'),
    "null": edited('"stage"', '"overlap_comm": null, "stage"'),
    "false section": edited('"optimizer"', '"fp16": false, "optimizer"'),
    "never print": edited('"optimizer"', '"steps_per_print": Infinity, "optimizer"'),
    "1 MB": TEXT.encode().ljust(2**20),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(load, form):
    config = load(FORMS[form])
    assert repr(config) == repr(Config.load(KEYS))
    assert (config.train_batch_size, config.tensorboard.job_name) == (12, "größe")
    assert (weights_dtype(config), wire_dtype(config)) == (torch.bfloat16, torch.bfloat16)


BROKEN = {
    "line 3, column 3 is not JSON": edited("12,", "12"),
    "line 2, column 27 .*// all": edited("12,", "12, // all"),
    "line 16, .*True": edited("true", "True"),
    "line 1, .*comma": b'{"train_batch_size": 1,}',
    "line 27 is not utf-8 text. Save it as UTF-8": TEXT.encode("cp1252"),
    "zero_optimization.stage appears twice": edited('"stage"', '"stage": 3, "stage"'),
    "is empty": b" \r\n",
    "one JSON object": b"[]",
    "larger than 1 MB": TEXT.encode().ljust(2**20 + 1),
    "more than 32 levels": b"[" * 200_000,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_named_with_the_place(load, message):
    with pytest.raises(ValueError, match=f"ds config.json: .*{message}"):
        load(BROKEN[message])


def test_32_levels_are_the_most(load):
    def nested(levels):
        return b'{"train_batch_size": 1, "wandb": %s}' % (b"[" * (levels - 1) + b"]" * (levels - 1))

    assert load(nested(32)).skipped == ("wandb",)
    with pytest.raises(ValueError, match="more than 32 levels"):
        load(nested(33))


def test_a_dict_that_holds_itself_is_refused():
    keys = {"train_batch_size": 1}
    keys["wandb"] = [keys, keys]
    with pytest.raises(ValueError, match="more than 32 levels"):
        Config.load(keys)


def test_a_path_comes_as_text_or_in_arguments(tmp_path):
    path = tmp_path / "config.json"
    with pytest.raises(FileNotFoundError, match="config.json"):
        Config.load(path)
    path.write_bytes(TEXT.encode())
    namespaces = [
        argparse.Namespace(**{name: str(path)}) for name in ("deepspeed_config", "deepspeed")
    ]
    for source in (str(path), *namespaces):
        assert Config.load(source) == Config.load(KEYS)


def test_json_text_is_not_taken_for_a_path():
    with pytest.raises(ValueError, match="JSON text, not a path"):
        Config.load(TEXT)
