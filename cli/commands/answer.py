import argparse
import signal
import sys

from acmi_bus.bus import Bus, Conflict, InvalidArgument, NotFound, Posted, RequestRow
from acmi_bus.cli.identity import as_speaker
from acmi_bus.cli.output import add_json_flag, local_time, plain, show_json
from acmi_bus.schemas import ids
from acmi_bus.schemas.paging import all_rows


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("position", nargs="?", type=int, help="default: go through all that wait")
    parser.add_argument("text", nargs="*", help="your answer, or a choice or its number; - reads stdin")
    parser.add_argument("--project", help="only this project's questions, and those with none")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as connected:
        bus = (await as_speaker(connected)).in_project(args.project or "*")
        if args.text:
            text = sys.stdin.read() if args.text == ["-"] else " ".join(args.text)
            posted = await _answer(bus, args.position, text)
            done = {"ok": True, "answered": args.position, "position": posted.position, "event": posted.event}
            return show_json(done) if args.json else _confirm(args.position, posted)
        if args.position is None:
            waiting = await all_rows(bus.people.questions)
        elif named := await bus.people.request(args.position):
            waiting = [named]
        else:
            raise NotFound(f"nothing is open at position {args.position}; `acmi-bus answer` lists what is")
        if args.json:
            return show_json({"questions": waiting})
        if not waiting:
            return print("No question waits for you.")
        await _go_through(bus, waiting)


async def _go_through(bus: Bus, waiting: list[RequestRow]) -> None:
    """All are listed first, so that the command is of use where nobody can type."""
    for listed in waiting:
        _show(listed)
    for listed in waiting:
        position = listed["position"]
        if (request := await bus.people.request(position)) is None:
            continue  # someone else has answered it meanwhile
        if sys.stdin.isatty() and (len(waiting) > 1 or request["summary"] != listed["summary"]):
            print()
            _show(request)
        if (text := _prompt(f"Answer to {position} (Enter skips it): ")) is None:
            return print("\nTo answer one: acmi-bus answer POSITION TEXT")
        try:
            if text.strip():
                _confirm(position, await _answer(bus, position, text))
        except (Conflict, NotFound, InvalidArgument) as error:
            print(f"Not sent: {plain(error)}", file=sys.stderr)


def _prompt(words: str) -> str | None:
    """None at the end of the input."""
    # The event loop's own handler would act on Ctrl-C only after the next line was typed.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return input(words if sys.stdin.isatty() else "")
    except EOFError:
        return None
    finally:
        signal.signal(signal.SIGINT, handler)


async def _answer(bus: Bus, position: int, text: str) -> Posted:
    request, text = await bus.people.request(position), text.strip()
    if _are_numbered(choices := request.get("choices", []) if request else []):
        text = {str(number): choice for number, choice in enumerate(choices, 1)}.get(text, text)
    return await bus.people.answer(position, text)


def _are_numbered(choices: list[str]) -> bool:
    """Not if one is itself a number, since "2" could then mean two things."""
    return not any(choice.isdecimal() for choice in choices)


def _show(request: RequestRow) -> None:
    project = f" ({request['project']})" if "project" in request else ""
    overdue = ", overdue" if request["overdue"] else ""
    asked = f"{ids.speaker_of(request)}{project}, {local_time(request['ts'])}{overdue}"
    print(plain(f"{request['position']}  {asked}"))
    for line in request["summary"].splitlines():
        print(f"    {plain(line)}")
    choices = request.get("choices", [])
    for number, choice in enumerate(choices, 1):
        print(f"      {f'{number}.' if _are_numbered(choices) else '-'} {plain(choice)}")


def _confirm(position: int, posted: Posted) -> None:
    print(f"Answered {position}: {plain(posted.event['summary'])}")
