"""The features that `interfaces` times, each as every interface spells it.

A table is a function of `n`, which makes a call new where a repeat would be a different job, and of
`made`, which is what the feature's `before` returned.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from acmi_bus.bus import Bus, Caller
from benchmarks.used_store import AGENT, LARGE, LESSON, PERSON, paths, text

GROUP = "codex"
_THREADS = ["thread:t0", "thread:t1", "thread:t2"]


class Feature(NamedTuple):
    name: str
    sdk: Callable[[Any], Any] | None  # of either bus
    tool: dict[str, Any] | None = None
    command: list[str] | None = None
    shows: str = ""  # every interface's reply must hold this, or the call did not do its job
    before: Callable[[Bus], Awaitable[Any]] | None = None  # not timed; as another agent


type Table = Callable[[int, Any], Iterator[Feature]]


def tool(name: str, /, **arguments: Any) -> dict[str, Any]:
    return {"name": name, "arguments": arguments}


def post(name: str, thread: str, summary: str, **fields: Any) -> Feature:
    options = {"parent_correlation_id": "parent", "choices": "choice"}
    words = [
        f"--{options.get(field, field)}={value}"
        for field, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return Feature(
        name,
        lambda bus: bus.timeline.append(f"thread:{thread}", summary=summary, **fields),
        tool("acmi_event", namespace="thread", id=thread, summary=summary, **fields),
        ["post", *words, "--", thread, summary],
    )


def get(name: str, thread: str) -> Feature:
    return Feature(
        name,
        lambda bus: bus.entities.get(f"thread:{thread}"),
        tool("acmi_get", namespace="thread", id=thread),
        ["get", thread],
    )


def search(name: str, words: str) -> Feature:
    return Feature(
        name,
        lambda bus: bus.search(words, limit=20),
        tool("acmi_cat", query=words, limit=20),
        ["search", "-n", "20", words],
        shows="thread:t",
    )


def recall(name: str, **span: str) -> Feature:
    query = "why does exporting invoices time out"
    return Feature(
        name,
        lambda bus: bus.memory.recall(query, **span),
        tool("memory_recall", query=query, **span),
        ["memory", "recall", query, *(f"--{end}={time}" for end, time in span.items())],
        shows="invoice exporter",
    )


def store(name: str, content: str, shows: str = "") -> Feature:
    return Feature(
        name,
        lambda bus: bus.memory.store(content),
        tool("memory_store", content=content),
        ["memory", "store", "--", content],
        shows,
    )


def check(name: str, files: list[str]) -> Feature:
    """The first file is claimed."""
    return Feature(name, lambda bus: bus.claims.blocking(files), None, ["claim", "check", *files], "agent1")


def import_notes(name: str, n: int, points: int) -> Feature:
    file = Path(f"notes-{n}.md")

    async def write(_: Bus) -> None:
        notes = "".join(f"- Note {n}.{point}: {text(n * points + point)}\n" for point in range(points))
        await asyncio.to_thread(file.write_text, notes)

    command = ["memory", "import", str(file)]
    return Feature(name, lambda bus: bus.memory.import_markdown(file), None, command, before=write)


def old_reads(n: int, made: Any) -> Iterator[Feature]:
    """Of the store's first events, so these are timed again once it has been archived."""
    yield Feature(
        "A chain of 20",
        lambda bus: bus.chains.get("c9"),
        tool("acmi_chain", correlationId="c9"),
        ["chain", "c9"],
        shows="thread:chain",
    )
    yield Feature(
        "History",
        lambda bus: bus.history.changes("project:site"),
        tool("acmi_history", namespace="project", id="site"),
        ["history", "project:site"],
        shows="build",
    )
    yield search("Search for a rare word", "Trondheim")
    yield Feature("Read an inbox", lambda bus: bus.inbox().read(), tool("acmi_inbox"), ["inbox"], "agent1")


def reads(n: int, made: Any) -> Iterator[Feature]:
    yield from old_reads(n, made)
    yield Feature(
        "Read an inbox, of all projects",
        lambda bus: bus.in_project("*").inbox().read(),
        tool("acmi_inbox", project="*"),
    )
    yield search("Search for two common words", "python install")
    yield Feature(
        "Search 3 timelines, no match",
        lambda bus: bus.timeline.search(_THREADS, query="zeppelin"),
        tool("acmi_cat", keys=_THREADS, query="zeppelin"),
    )
    yield Feature(
        "Merge 3 timelines, 50 rows",
        lambda bus: bus.timeline.search(_THREADS),
        tool("acmi_cat", keys=_THREADS),
        ["tail", *_THREADS, "-n", "50", "--no-follow"],
    )
    yield Feature(
        "A thread, in a project that has no post on it",
        lambda bus: bus.in_project("quiet").timeline.search(["thread:t1"]),
        tool("acmi_cat", keys=["thread:t1"], project="quiet"),
    )
    yield Feature(
        "Search for a word that only other projects use",
        lambda bus: bus.in_project("quiet").search("documentation"),
        tool("acmi_cat", query="documentation", project="quiet"),
    )
    yield get("Get an entity", "t0")
    yield get("Get an entity of 100 KB events", "large")
    yield Feature(
        "List 100 ids",
        lambda bus: bus.entities.list("work", limit=100),
        tool("acmi_list", namespace="work", limit=100),
    )
    yield Feature("Bootstrap", lambda bus: bus.sessions.bootstrap(), tool("acmi_bootstrap"))
    yield Feature("Fleet", lambda bus: bus.fleet.get(), tool("acmi_fleet"), ["fleet"])
    yield Feature(
        "List work",
        lambda bus: bus.work.board(limit=50),
        tool("acmi_work_list", limit=50),
        ["work", "list", "-n", "50"],
        shows="w8",
    )
    yield Feature(
        "Show work",
        lambda bus: bus.work.get("w9"),
        tool("acmi_work_get", id="w9"),
        ["work", "show", "w9"],
        shows="w8",
    )
    yield check("Check 1 path", paths()[:1])
    yield check("Check 1,000 paths", paths()[:1_000])
    yield recall("Recall")
    yield recall("Recall, since and until", since="7d", until="0s")
    yield Feature("Show retention", lambda bus: bus.retention.get(), None, ["retention"])


def writes(n: int, made: Any) -> Iterator[Feature]:
    site, item, file = {"namespace": "project", "id": "new"}, f"new{n}", f"src/part{n % 7}/file{n}.py"
    yield post("Mail to a group of windows", "mail", text(n), to=[GROUP])
    yield post("Post 20 B, 3 subscribers", "few", "The build is green..")
    yield post("Post 20 B, 3 subscribers, to all projects", "few", "The build is green..", project="*")
    yield post("Post 20 B, 1,000 subscribers", "many", "The build is green..")
    yield post("Post 100 KB", "large", LARGE)
    yield post("Ask a person", "mail", text(n), kind="hitl-required", choices=["Yes", "No"])
    yield post("Hand off", "mail", text(n), kind="handoff", to=["agent2"])
    completion = post(
        "Complete a handoff", "mail", text(n), kind="handoff-complete", parent_correlation_id=f"h{n}"
    )
    yield completion._replace(
        before=lambda bus: bus.timeline.append(
            "thread:mail", summary=text(n), kind="handoff", to=[AGENT], correlation_id=f"h{n}"
        )
    )
    yield Feature(
        "Set a signal",
        lambda bus: bus.signals.set("project:new", "n", n),
        tool("acmi_signal", **site, signals={"n": n}),
    )
    yield Feature(
        "Set a profile",
        lambda bus: bus.profile.set("project:new", {"n": n}),
        tool("acmi_profile", **site, profile={"n": n}),
    )
    yield Feature(
        "Set a rollup", lambda bus: bus.rollups.set(None, {"n": n}), tool("acmi_rollup_set", rollup={"n": n})
    )
    yield Feature(
        "Add work, with a priority and 2 dependencies",
        lambda bus: bus.work.create(item, {"title": text(n), "priority": 1}, depends_on=["w7", "w9"]),
        tool("acmi_work_create", id=item, title=text(n), priority="1", dependsOn=["w7", "w9"]),
        ["work", "add", "-p", "1", "--depends-on", "w7,w9", "--", item, text(n)],
    )
    yield Feature(
        "Set work done, which unblocks an item",
        lambda bus: bus.work.update(item, status="done"),
        tool("acmi_work_signal", id=item, signals={"status": "done"}),
        ["work", "set", item, "--status", "done"],
        before=lambda bus: bus.work.plan([{"id": item}, {"id": f"after{n}", "depends_on": [item]}]),
    )
    yield Feature(
        "Take the next item",
        lambda bus: bus.claims.next(),
        tool("acmi_claim", action="next"),
        ["claim", "next"],
        shows="work:",
        before=lambda bus: bus.work.create(item, {"title": text(n), "priority": 0}),
    )
    for name, resource in (("Claim a name", f"r{n}"), ("Claim a path", f"path:{file}")):
        yield Feature(
            name,
            lambda bus, resource=resource: bus.claims.acquire(resource),
            tool("acmi_claim", action="acquire", resource=resource),
            ["claim", "acquire", resource],
        )
    yield store("Store a memory", text(-n))
    yield store("Store a memory that has `similar` ones", LESSON.format(n), shows="invoice exporter")
    yield Feature("Open a window", lambda bus: bus.windows.open(f"opened{n // 10}"))
    yield Feature(
        "Close a window",
        lambda bus: bus.as_caller(made[0]).windows.close(made[1]),
        before=_window_with_a_claim,
    )


async def _window_with_a_claim(bus: Bus) -> tuple[Caller, str]:
    window = await bus.windows.open("closed")
    own = await bus.as_window(window.name)
    await own.claims.acquire("path:closing")
    return own.caller, window.lease


def brief(n: int, made: Any) -> Iterator[Feature]:
    names = ("Read an inbox", "Bootstrap", "List work", "Recall", "Post 20 B, 3 subscribers")
    for feature in (*reads(n, made), *writes(n, made)):
        if feature.name in names:
            yield feature._replace(sdk=None, command=None)


def people(n: int, made: Any) -> Iterator[Feature]:
    yield Feature(
        "A person's inbox", lambda bus: bus.inbox().read(), tool("acmi_inbox"), ["inbox"], f"user:{PERSON}"
    )
    yield Feature(
        "Open questions",
        lambda bus: bus.people.questions(),
        tool("acmi_fleet", section="needs_human"),
        ["answer", "--json"],
        shows="Yes",
    )
    answer = post("", "mail", "Yes", kind="hitl-resolved", parent_correlation_id=f"q{n}")
    yield Feature(
        "Answer",
        lambda bus: bus.people.answer(made.position, "Yes"),
        answer.tool,
        ["answer", str(made and made.position), "Yes"],
        before=lambda bus: bus.timeline.append(
            "thread:mail", summary=text(n), kind="hitl-required", correlation_id=f"q{n}"
        ),
    )


def jobs(n: int, made: Any) -> Iterator[Feature]:
    """What is too long to repeat."""
    yield Feature("A digest of the whole store", lambda bus: bus.digest.get(), None, ["digest"], "shop")
    yield import_notes("Import 20 notes", n, 20)
    yield import_notes("Import 2,000 notes", n, 2_000)
    yield Feature(
        "Export all", lambda bus: bus.custody.export_all(f"all-{n}"), None, ["export", "--all", f"all-{n}"]
    )
    yield Feature("Set up Claude Code", None, None, ["setup", "claude-code", "--write"])
    yield Feature("Doctor", None, None, ["doctor", "claude-code"], shows="mail")
    archive = ["archive", "--older-than", "0s"]
    yield Feature("Archive the whole store", None, None, archive)
    yield Feature(
        "Archive 1,000 more events",
        lambda bus: bus.custody.archive(older_than="0s"),
        None,
        archive,
        before=lambda bus: asyncio.gather(
            *(bus.timeline.append("thread:t3", summary=text(number)) for number in range(1_000))
        ),
    )


def archived(n: int, made: Any) -> Iterator[Feature]:
    yield from old_reads(n, made)
    yield Feature(
        "50 posts from before the newest 1,000",
        lambda bus: bus.timeline.search(["thread:t0"], until=made),
        tool("acmi_cat", keys=["thread:t0"], until=str(made)),
        shows="thread:t0",
        before=_time_of_an_early_post,
    )


async def _time_of_an_early_post(bus: Bus) -> float:
    return (await bus.timeline.read("thread:t0", limit=100))[-1]["ts"]


def forgetting(n: int, made: Any) -> Iterator[Feature]:
    command = ["retention", "forget", "--older-than", "0s", "--yes"]
    yield Feature("Forget the whole history", None, None, command)
