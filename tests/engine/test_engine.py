"""The engine's loop, against one plain process."""

import argparse
import copy
import json
import re
import sys

import pytest
import torch
from torch import nn

import distopt
from tests.engine.support import (
    BASE,
    Plain,
    assert_same_weights,
    build,
    engine_for,
    printed,
    shared_folder,
    train,
)
from tests.ranks import Cases
from tests.zero.support import STAGES, assert_close, batch

case = Cases(world_size=2)


@case(stage=STAGES, offload=["none", "cpu"])
def test_accumulation_and_clipping_match_one_process(stage, offload):
    model = build()
    plain = Plain(model, accumulation=3, clip=0.5)
    zero = {"offload_optimizer": {"device": offload}}
    engine = engine_for(
        model, stage=stage, train_batch_size=30, gradient_clipping=0.5, zero_optimization=zero
    )
    norms, seen = [], []
    for number in range(6):
        loss = engine(batch(number, distopt.rank()))
        assert engine.backward(loss) == loss / 3
        boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        seen.append((boundary, engine.was_step_applied()))
        norms += [engine.get_global_grad_norm()] * boundary
    assert seen == [(False, False), (False, False), (True, True)] * 2
    assert norms == pytest.approx(plain.train(2)) and min(norms) > 0.5
    assert_same_weights(engine, plain.model)
    assert (engine.micro_steps, engine.global_steps, engine.global_samples) == (6, 2, 60)
    assert engine.get_batch_info() == (30, 5, 3)
    assert engine.zero_optimization_stage() == stage
    assert engine.optimizer._core.sharded.options.offload == (offload == "cpu")


@case()
def test_the_bucket_size_is_a_limit():
    def buckets(size):
        engine = engine_for(stage=2, zero_optimization={"reduce_bucket_size": size})
        return [bucket.length for bucket in engine.optimizer._core.sharded.buckets]

    assert max(buckets(100)) <= 104 < max(buckets(5e8))
    assert buckets(5e8) == buckets("auto")


@case(stage=[0, 1])
def test_nothing_is_sent_between_boundaries(stage):
    engine = engine_for(stage=stage, gradient_accumulation_steps=3)
    before = engine.optimizer.traffic()
    train(engine, range(2))
    assert engine.optimizer.traffic() == before
    engine.backward(engine(batch(2, distopt.rank())))
    assert engine.optimizer.traffic().gradients > before.gradients


@case(stage=[1, 3])
def test_the_user_may_set_the_boundaries(stage):
    model = build()
    plain = Plain(model)
    engine = engine_for(model, stage=stage, gradient_accumulation_steps=5)
    for number in range(2):
        engine.set_gradient_accumulation_boundary(number == 1)
        with engine.no_sync():
            engine.backward(engine(batch(number, distopt.rank())) / 2, scale_wrt_gas=False)
        engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(plain.update(range(2)))
    assert_same_weights(engine, plain.model)
    engine.set_gradient_accumulation_boundary(None)
    assert not engine.is_gradient_accumulation_boundary()


@case(stage=[2, 3])
def test_a_retained_graph_runs_again(stage):
    model = build()
    plain = Plain(model, factor=2)
    engine = engine_for(model, stage=stage)
    loss = engine(batch(0, distopt.rank()))
    engine.backward(loss, retain_graph=True)
    engine.backward(loss)
    engine.step()
    plain.train(1)
    assert_same_weights(engine, plain.model)


@case()
def test_gradients_may_be_summed_over_ranks():
    model = build()
    plain = Plain(model, factor=2)
    engine = engine_for(model, stage=2, gradient_allreduce_op="sum")
    train(engine, range(2))
    plain.train(2)
    assert_same_weights(engine, plain.model)


@case()
def test_a_backward_that_skips_the_division_is_refused():
    engine = engine_for(gradient_accumulation_steps=2)
    train(engine, [0])
    engine(batch(1, distopt.rank())).backward()
    with pytest.raises(RuntimeError, match="engine.backward"):
        engine.step()


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.tied = nn.Embedding(2000, 8), nn.Embedding(11, 8)
        self.head = nn.Linear(8, 11)
        self.head.weight = self.tied.weight

    def forward(self, tokens):
        return nn.functional.cross_entropy(
            self.head(self.table(tokens) + self.tied(tokens)), tokens
        )


@case(stage=STAGES)
def test_sparse_gradients_change_only_the_traffic(stage):
    adamw = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}}
    plain = Plain(build(Lookup), lambda params: torch.optim.AdamW(params, 0.01, weight_decay=0.1))
    plain.train(2)
    sent = {}
    for sparse in (False, True):
        engine = engine_for(build(Lookup), stage=stage, optimizer=adamw, sparse_gradients=sparse)
        train(engine, range(2))
        assert_same_weights(engine, plain.model)
        sent[sparse] = engine.optimizer.traffic().gradients
    assert sent[True] == sent[False] if stage == 3 else sent[True] < sent[False] / 10


@case()
def test_what_is_passed_beats_the_config():
    model = build()
    plain = Plain(model, lambda params: torch.optim.Adagrad(params, lr=0.1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(plain.optimizer, 0.5)
    for number in range(3):
        plain.update([number])
        schedule.step()
    unread = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    for as_factories in (False, True):
        mine = copy.deepcopy(model)
        optimizer = lambda params: torch.optim.Adagrad(params, lr=0.1)  # noqa: E731
        scheduler = lambda inner: torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)  # noqa: E731
        if not as_factories:
            optimizer = optimizer(mine.parameters())
            scheduler = scheduler(optimizer)
        arguments = {"optimizer": optimizer, "lr_scheduler": scheduler}
        engine = engine_for(mine, stage=2, scheduler=unread, arguments=arguments)
        train(engine, range(3))
        assert_same_weights(engine, plain.model)
        assert engine.get_lr() == [0.1 / 8]


@case()
def test_groups_get_their_own_rates_from_the_first_update():
    model = build()
    used = []
    groups = [{"params": model.blocks.parameters()}, {"params": [model.head.bias]}]
    ramp = {"warmup_max_lr": [0.4, 0.8], "warmup_num_steps": 4, "warmup_type": "linear"}
    schedule = {"type": "warmuplr", "params": ramp}
    engine = engine_for(model, scheduler=schedule, arguments={"model_parameters": groups})
    engine.optimizer.register_step_pre_hook(lambda *_: used.append(engine.get_lr()))
    train(engine, range(3))
    assert used == [[0, 0], [0, 0], [0.1, 0.2]]
    assert engine.get_mom() == [0.9, 0.9]
    assert all(param.grad is None for param in model.parameters())


@case()
def test_a_scheduler_that_counts_samples_is_told_them():
    class BySamples:
        seen = 0

        def step(self, increment):
            self.seen += increment

    engine = engine_for(arguments={"lr_scheduler": BySamples()})
    train(engine, range(2))
    engine.step(lr_kwargs={"increment": 1})
    assert engine.lr_scheduler.seen == 21


@case(drop_last=[False, True])
def test_training_data_is_shared_out(drop_last):
    arguments = {"training_data": range(24), "collate_fn": tuple}
    engine = engine_for(dataloader_drop_last=drop_last, arguments=arguments)
    order = torch.utils.data.DistributedSampler(range(24))
    expected = torch.utils.data.BatchSampler(order, 5, drop_last)
    assert list(engine.training_dataloader) == list(map(tuple, expected))
    assert next(iter(engine.deepspeed_io(range(24), 2, "eval"))) == ((0, 2), (1, 3))[distopt.rank()]


@case()
def test_a_model_without_an_optimizer_is_only_evaluated():
    model = build()
    expected = model(batch(0, 0)).detach()
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
    engine, *rest = distopt.initialize(model=model, config=config)
    assert rest == [None, None, None]
    assert_close(engine(batch(0, 0)), expected)
    assert engine.head is model.head
    with pytest.raises(RuntimeError, match="needs an optimizer"):
        engine.step()


@case()
def test_a_cell_may_run_twice():
    model = build()
    plain = Plain(model)
    engine = engine_for(engine_for(model, stage=3), stage=3)
    train(engine, range(2))
    plain.train(2)
    assert engine.module is model
    assert_same_weights(engine, plain.model)


@case()
def test_rank_0_prints_and_writes_what_the_config_asks_for():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with shared_folder() as folder, printed() as out:
        engine = engine_for(
            gradient_accumulation_steps=2,
            steps_per_print=2,
            wall_clock_breakdown=True,
            tensorboard={"enabled": True, "output_path": str(folder), "job_name": "job"},
            zero_optimization={"overlap_comm": True},
            prescale_gradients=False,
        )
        losses = []
        for number in range(8):
            losses.append(engine.backward(engine(batch(number, distopt.rank()))).item())
            engine.step()
        means = [sum(losses[n : n + 2]) for n in range(0, 8, 2)]
        assert engine.tput_timer.avg_samples_per_sec() > 0
        if distopt.rank() == 1:
            assert out.getvalue() == ""
            return
        events = EventAccumulator(str(folder / "job")).Reload()
        written = events.Scalars("Train/Samples/train_loss")
        assert [event.step for event in written] == [20, 40, 60, 80]
        assert [event.value for event in written] == pytest.approx(means)
        assert events.Scalars("Train/Samples/lr")[0].value == pytest.approx(0.05)
        assert len(events.Scalars("Train/Samples/elapsed_time_ms_backward")) == 2
        skipped, first, times, second, _ = out.getvalue().splitlines()
        assert skipped.endswith("zero_optimization.overlap_comm, prescale_gradients")
        assert first == f"step 2 | loss: {means[1]:.4f} | lr: 0.05"
        assert second.startswith(f"step 4 | loss: {means[3]:.4f} | lr: 0.05 | samples/s: ")
        assert re.fullmatch(r"time \(ms\) \| forward: \S+ \| backward: \S+ \| step: \S+", times)


@case()
def test_the_config_may_come_from_parsed_arguments():
    with shared_folder() as folder:
        file = folder / f"{distopt.rank()}.json"
        file.write_text(json.dumps({**BASE, "gradient_clipping": "auto"}))
        args = argparse.Namespace(deepspeed_config=str(file))
        engine = distopt.initialize(args, build(), overrides={"gradient_clipping": 2})[0]
        assert engine.gradient_clipping() == 2
        with pytest.raises(ValueError, match="each give a config"):
            distopt.initialize(args, build(), config=BASE)


@case()
def test_bad_arguments_raise_on_every_rank_and_leave_the_model_alone():
    model, is_second = build(precision=torch.float32), distopt.rank() == 1
    stranger = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    for kind, message, keys in [
        (ValueError, "Did you mean AdamW", {"optimizer": {"type": "AdamWW"}}),
        (
            ValueError,
            "params.beta .* betas",
            {"optimizer": {"type": "adam", "params": {"beta": 1}}},
        ),
        (ValueError, "1-bit", {"optimizer": {"type": "OneBitAdam"}}),
        (TypeError, "true or false", {"optimizer": {"type": "Adam", "params": {"amsgrad": "no"}}}),
        (ValueError, "lr is 'x'", {"optimizer": {"type": "SGD", "params": {"lr": "x"}}}),
        (TypeError, "is the text", {"optimizer": {"type": "SGD", "params": {"dampening": "x"}}}),
        (TypeError, "Pass an optimizer", {"arguments": {"optimizer": "Adam"}}),
        (ValueError, "Did you mean OneCycle", {"scheduler": {"type": "OneCycel"}}),
        (ValueError, "total_num_steps is missing", {"scheduler": {"type": "WarmupDecayLR"}}),
        (ValueError, "another optimizer", {"arguments": {"lr_scheduler": stranger}}),
        (ValueError, "is empty", {"arguments": {"model_parameters": iter(())}}),
        (TypeError, "get_data_parallel_group", {"arguments": {"mpu": object()}}),
        (ValueError, "mesh_param", {"arguments": {"mesh_param": (1, 2)}}),
        (ValueError, "train_batch_size is 15", {"train_batch_size": 15}),
        (ValueError, "no multiple", {"train_batch_size": 20 + is_second}),
        (RuntimeError, "differ in their config", {"gradient_accumulation_steps": 1 + is_second}),
    ]:
        with pytest.raises(kind, match=message):
            engine_for(model, stage=3, bf16={"enabled": True}, **keys)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ImportError, match="pip install"):
        patch.setitem(sys.modules, "torch.utils.tensorboard", None)
        engine_for(model, tensorboard={"enabled": True})
    with pytest.raises(TypeError, match="by name"):
        distopt.initialize(model, config=BASE)
    assert_close(model.state_dict(), build(precision=torch.float32).state_dict())
