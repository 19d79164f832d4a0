import argparse

from acmi_bus.bus import Bus
from acmi_bus.cli.output import add_json_flag, counted, show_json, show_table
from acmi_bus.schemas.limits import MIB


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        status = await bus.log.status()
        consumers = await bus.consumers.list()
    if args.json:
        return show_json({**status, "consumers": consumers})

    memory = f"{status['used_memory_bytes'] / MIB:.1f} MiB"
    if status["max_memory_bytes"]:
        memory += f" of {status['max_memory_bytes'] / MIB:.0f} MiB"
    durability = "AOF on" if status["durable"] else "no AOF: a restart can lose acknowledged writes"
    rows = [
        ("store", status["store"]),
        ("server", f"{status['server_version']}, {memory}, {status['eviction_policy']}, {durability}"),
        ("tenant", status["tenant"] or "(none)"),
        ("log", counted(status["head"], "event")),
    ]
    for name, group in status["groups"].items():
        kept_by = "a worker" if group["worker"] else "readers and writers (no worker)"
        rows.append((name, f"lag {group['lag']:,}, kept by {kept_by}"))
    for each in consumers:
        rows.append((f"consumer {each['name']}", f"lag {each['lag']:,}, {each['parked']:,} parked"))
    if count := status["parked_count"]:
        rows.append(("parked", f"{counted(count, 'event')} could not be applied to the views"))
        for name, why in status["parked"].items():
            rows.append(("", f"position {name}: {why['type']}, {why['error']}"))
    if count := status["set_aside_count"]:
        rows.append(("set aside", f"{count:,} values that others wrote, in the hash acmi-bus:aside"))
        rows += [("", name) for name in status["set_aside"]]
    show_table(rows)
