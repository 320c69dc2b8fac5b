"""Which hosts and slots the options choose. They stay in the hostfile's order."""

from dataclasses import replace

from distopt.launcher.cluster.hosts import Host


def select(
    hosts: list[Host],
    *,
    include: str | None = None,
    exclude: str | None = None,
    num_nodes: int | None = None,
    num_gpus: int | None = None,
) -> list[Host]:
    if include and exclude:
        raise ValueError("--include and --exclude don't go together. Keep one of the two.")
    text = include or exclude
    if not text:
        return _first(hosts, num_nodes, num_gpus)
    option = "--include" if include else "--exclude"
    if num_nodes or num_gpus:
        raise ValueError(f"{option} doesn't go with --num_nodes or --num_gpus. Keep one kind.")
    named = _named_slots(option, text, hosts)
    chosen = []
    for host in hosts:
        slots = tuple(slot for slot in host.slots if ((host.name, slot) in named) == bool(include))
        if slots:
            chosen.append(replace(host, slots=slots))
    if not chosen:
        raise ValueError(f"--exclude {text!r} leaves no slot. Exclude less.")
    return chosen


def _first(hosts: list[Host], num_nodes: int | None, num_gpus: int | None) -> list[Host]:
    if num_nodes and num_nodes > len(hosts):
        raise ValueError(
            f"--num_nodes is {num_nodes}, but the hosts are {_names(hosts)}. "
            "Lower it, or give a --hostfile with more."
        )
    for host in hosts[:num_nodes]:
        if num_gpus and num_gpus > len(host.slots):
            raise ValueError(f"--num_gpus is {num_gpus}, but {_slots_of(host)}. Lower it.")
    return [replace(host, slots=host.slots[:num_gpus]) for host in hosts[:num_nodes]]


def _named_slots(option: str, text: str, hosts: list[Host]) -> set[tuple[str, str]]:
    """Read ``a@b:0,2``: every slot of a, and two of b."""
    by_name = {host.name.lower(): host for host in hosts}
    named = set()
    for part in text.split("@"):
        name, colon, listed = (piece.strip() for piece in part.partition(":"))
        host = by_name.get(name.lower())
        if host is None:
            raise ValueError(
                f"{option} names the host {name!r}, but the hosts are {_names(hosts)}. "
                "Join hosts with '@' and slots with ',', as in gpu1@gpu2:0,2."
            )
        for slot in map(str.strip, listed.split(",") if colon else host.slots):
            if slot not in host.slots:
                raise ValueError(f"{option} names the slot {slot!r}, but {_slots_of(host)}.")
            named.add((host.name, slot))
    return named


def _names(hosts: list[Host]) -> str:
    return "only " + ", ".join(host.name for host in hosts)


def _slots_of(host: Host) -> str:
    return f"the slots of {host.name} are only {','.join(host.slots)}"
