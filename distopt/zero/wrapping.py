"""From a model and its optimizers to a working core.

The ranks first check their arguments and compare them, so a refusal leaves everything as it was.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.comm import world
from distopt.comm.agreement import Agreement
from distopt.comm.choice import TRANSPORTS, choose_transport, resolve_group
from distopt.comm.peers import connect
from distopt.precision.scalers import LossScaler
from distopt.zero import checks, claims
from distopt.zero.bucket import Bucket
from distopt.zero.core import Core
from distopt.zero.meta import Filler, Init, meta_tensors
from distopt.zero.options import Options
from distopt.zero.slots import Slot, bucketed, from_masks, survey, to_mask
from distopt.zero.stage3.hooks import hook_model
from distopt.zero.stage3.lender import Lender
from distopt.zero.stage3.units import UnitChoice, Units, find_units
from distopt.zero.stepping.probe import check_supported
from distopt.zero.table_checks import check_tables
from distopt.zero.takeover import take_over
from distopt.zero.weights import Weights

_PHASE = "ZeroOptimizer()"


@dataclass(frozen=True)
class Arguments:
    """The constructor's, unchecked. ``options`` raises if they are wrong."""

    options: Callable[[], Options]
    max_grad_norm: float | None
    loss_scaler: LossScaler | None
    units: UnitChoice | None
    device: torch.device | str | int | None
    init: Init | None
    process_group: "dist.ProcessGroup | None"


def wrap(model: nn.Module, optimizers: Sequence[Optimizer], arguments: Arguments) -> Core:
    """Collective."""
    group = resolve_group(arguments.process_group)
    agreement = Agreement(connect(group, _PHASE))
    world_size = agreement.peers.size

    with agreement.checking(_PHASE) as same:
        options = arguments.options()
        device = _check_arguments(model, optimizers, arguments, options, agreement)
        units = find_units(model, arguments.units) if options.stage == 3 else None
        number_of = {id(param): number for number, param in enumerate(model.parameters())}
        same[claims.SETTINGS] = asdict(options) | {
            "max_grad_norm": arguments.max_grad_norm,
            "loss_scaler": repr(arguments.loss_scaler),
        }
        same[claims.MODEL] = claims.describe_model(model)
        same[claims.HYPERPARAMETERS] = claims.describe_groups(optimizers, number_of)

    devices = take_over(model, optimizers, agreement, _PHASE)
    _drop_state_of_meta_parameters(model, optimizers, agreement)
    with agreement.checking(_PHASE) as same:
        slots = _survey(model, options, units, device, devices)
        checks.check_tensors(slots, options)
        transport_name = choose_transport(group, {slot.device for slot in slots})
        same[claims.MODEL] = claims.describe_layout(slots)
        same[claims.SETTINGS] = {"DISTOPT_TRANSPORT": transport_name}
        same[claims.STATE] = claims.describe_state(_existing_state(optimizers, slots))

    if optimizers:
        checks.warn_of_differences(model, world_size)
        checks.warn_of_underflow(slots, arguments.loss_scaler)
    else:
        model.requires_grad_(False)
    if units is not None and world_size > 1:
        checks.warn_of_one_unit(slots)

    earlier_gradients = _take_gradients(slots)
    transport = TRANSPORTS[transport_name](agreement.peers, group)
    weights = Weights(slots, options, transport, agreement)
    lender = _load(model, weights, units, arguments.init, device)
    core = Core(model, weights, lender, optimizers, arguments.loss_scaler)
    for slot, gradient in earlier_gradients.items():
        core.gradients.add(slot, gradient.to(slot.device), 1 / world_size, ours=False)
    return core


def _check_arguments(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    arguments: Arguments,
    options: Options,
    agreement: Agreement,
) -> torch.device | None:
    """Returns the device that the model is to move to, if any."""
    checks.check_model(model)
    checks.check_membership(model, optimizers)
    check_tables(model, optimizers, options.stage)
    checks.check_step_settings(arguments.max_grad_norm, arguments.loss_scaler)
    large = [*model.modules(), *model.parameters(), *model.buffers()]
    for optimizer in optimizers:
        check_supported(optimizer, large, sharded=options.shards(agreement.peers.size) > 1)

    if arguments.init is not None and not callable(arguments.init):
        raise TypeError(f"init is {arguments.init!r}. Pass a function that fills one module.")
    if agreement.peers.rank == 0:
        on_meta = meta_tensors(model)
        if on_meta and arguments.init is None:
            raise ValueError(
                f"{on_meta[0]} is on the meta device, and has no values. Pass init=, a function "
                "that fills one module, such as `lambda module: module.reset_parameters()`."
            )
    if arguments.device is None:
        return None
    # Gives "cuda" its index, and fails here if there is no such device.
    device = torch.empty(0, device=arguments.device).device
    if device.type == "meta":
        raise ValueError("device is 'meta'. Pass the device to train on: distopt.device().")
    return device


def _survey(
    model: nn.Module,
    options: Options,
    units: Units | None,
    device: torch.device | None,
    earlier_devices: Mapping[int, torch.device],
) -> list[Slot]:
    def destination(param: Tensor) -> torch.device:
        present = world.device() if param.is_meta else param.device
        return device or earlier_devices.get(id(param), present)

    return survey(
        model,
        dtype=options.dtype,
        devices={id(param): destination(param) for param in model.parameters()},
        units=None if units is None else units.of_parameter,
    )


def _drop_state_of_meta_parameters(
    model: nn.Module, optimizers: Sequence[Optimizer], agreement: Agreement
) -> None:
    """Adagrad makes its state at once. Where a rank has it without values, a step makes it anew."""
    params = list(model.parameters())
    mine = to_mask(number for number, param in enumerate(params) if param.is_meta)
    for number in from_masks(agreement.reach(_PHASE, share=mine)):
        param = params[number]
        for optimizer in optimizers:
            if param.is_meta or optimizer.state.get(param, {}).get("step") == 0:
                optimizer.state.pop(param, None)


def _existing_state(optimizers: Sequence[Optimizer], slots: Sequence[Slot]) -> dict[str, object]:
    found: dict[str, object] = {}
    for optimizer in optimizers:
        for slot in slots:
            if state := optimizer.state.get(slot.param):
                found[f"the checksum of the state of {slot.name}"] = state
    return found


def _take_gradients(slots: Sequence[Slot]) -> dict[Slot, Tensor]:
    gradients = {}
    for slot in slots:
        if slot.param.requires_grad and slot.param.grad is not None:
            gradients[slot], slot.param.grad = slot.param.grad, None
    return gradients


def _load(
    model: nn.Module,
    weights: Weights,
    units: Units | None,
    init: Init | None,
    device: torch.device | None,
) -> Lender | None:
    """Move rank 0's values into the buckets, unit by unit, and the buffers to the device."""
    agreement = weights.agreement
    buckets: dict[int, list[Bucket]] = defaultdict(list)
    for bucket in weights.add_buckets(bucketed(weights.slots, weights.options)):
        buckets[bucket.unit].append(bucket)
    lender = None if units is None else Lender(weights)

    any_meta = any(agreement.reach(_PHASE, share=bool(meta_tensors(model))))
    if init is not None and not any_meta:
        warnings.warn("init is not used: nothing is on the meta device.", stacklevel=4)
    is_source = agreement.peers.rank == 0
    filler = Filler(model, weights.slots, init, device or world.device(), needs_values=is_source)
    for unit in filler.units():
        if any_meta:
            try:
                with agreement.checking(_PHASE):
                    filler.fill(unit)
            except Exception:
                filler.undo()
                if lender is not None:
                    lender.close()
                raise
        for bucket in buckets[unit]:
            weights.load(bucket, from_rank_0=True, keep_full=lender is None)
            if lender is not None:
                lender.drop(bucket)
            weights.tidy_up_after(bucket)

    for slot in weights.slots:
        if slot.bucket is None:
            weights.load_loose(slot)
    if device is not None:
        move_buffers(model, device)
    for buffer in model.buffers():
        weights.copy_from(0, buffer)
    if lender is not None and units is not None:
        hook_model(lender, units)
    return lender


def move_buffers(model: nn.Module, device: torch.device | str) -> None:
    """Unlike ``model.to``, this leaves the parameters alone."""
    moved = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, moved.get(id(buffer), buffer))
