"""What a person does from the page. An action takes a form to the SDK, and says what came of it."""

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from acmi_bus.bus import Bus, InvalidArgument, NotFound, Posted, WriteOptions


class Action(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    key: str | None = None  # the same when the page sends a form again, so that it is stored once

    @property
    def options(self) -> WriteOptions:
        return {"idempotency_key": self.key}

    async def run(self, bus: Bus) -> str:
        raise NotImplementedError


def _names(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip())]


def _member(text: str) -> str:
    return text.strip().removeprefix("@")


def _with_warning(done: str, warning: str | None) -> str:
    return f"{done} Note: {warning}{'' if warning.endswith('?') else '.'}" if warning else done


def _with_notes(done: str, posted: Posted) -> str:
    notes = [f"{name} is not there now, so it waits for them." for name in posted.notes.get("absent", ())]
    notes += [f"Nobody is called @{name} yet." for name in posted.unknown_mentions]
    if "still_open" in posted.notes and posted.event["kind"] != "hitl-resolved":
        notes.append("The question stays open until you answer it.")
    return " ".join([done, *notes])


_Text = Field(pattern=r"\S")


class Answer(Action):
    position: int
    text: str

    async def run(self, bus: Bus) -> str:
        return _with_notes("Answered.", await bus.people.answer(self.position, self.text, **self.options))


class Post(Action):
    entity: str
    text: str = _Text
    to: str = ""
    project: str = ""

    async def run(self, bus: Bus) -> str:
        name = self.entity.strip()
        posted = await bus.timeline.append(
            name if ":" in name else f"thread:{name.removeprefix('#')}",
            kind="message",
            summary=self.text,
            to=list(map(_member, _names(self.to))) or None,
            project=self.project.strip() or None,
            **self.options,
        )
        return _with_notes("Posted.", posted)


class Reply(Action):
    position: int
    text: str = _Text

    async def run(self, bus: Bus) -> str:
        return _with_notes("Replied.", await bus.people.reply(self.position, self.text, **self.options))


class MarkRead(Action):
    cursors: list[str]

    async def run(self, bus: Bus) -> str:
        await bus.inbox().mark_read(self.cursors, **self.options)
        return "Marked as read."


class AddWork(Action):
    title: str = _Text
    description: str = ""
    priority: int = Field(2, ge=0, le=4)
    owner: str = ""
    project: str = ""
    work_id: str = ""
    depends_on: str = ""

    async def run(self, bus: Bus) -> str:
        work_id = self.work_id.strip() or await bus.work.unused_id(self.title)
        given = {"description": self.description.strip(), "owner": _member(self.owner)}
        profile = {"title": self.title.strip(), "priority": self.priority} | {
            name: text for name, text in given.items() if text
        }
        planned = await bus.in_project(self.project.strip() or None).work.create(
            work_id, profile, depends_on=_names(self.depends_on), **self.options
        )
        return _with_warning(f"Added {work_id}.", planned.warning)


class ChangeWork(Action):
    """Only what the person changed is written, since an agent may have changed the rest meanwhile."""

    work_id: str
    priority: int
    owner: str
    was_priority: int
    was_owner: str = ""

    async def run(self, bus: Bus) -> str:
        priority = None if self.priority == self.was_priority else self.priority
        owner = None if self.owner.strip() == self.was_owner else _member(self.owner)
        if priority is None and owner is None:
            return "Nothing was changed."
        written = await bus.work.update(self.work_id, priority=priority, owner=owner, **self.options)
        return _with_warning(f"Changed {self.work_id}.", written.warning)


class RetryWork(Action):
    work_id: str

    async def run(self, bus: Bus) -> str:
        written = await bus.work.update(self.work_id, status="open", **self.options)
        return _with_warning(f"{self.work_id} is back in the queue.", written.warning)


class CancelWork(Action):
    work_id: str

    async def run(self, bus: Bus) -> str:
        written = await bus.work.update(self.work_id, status="cancelled", **self.options)
        return _with_warning(f"Cancelled {self.work_id}.", written.warning)


class FreeClaim(Action):
    resource: str
    holder: str
    project: str | None = None

    async def run(self, bus: Bus) -> str:
        freed = await bus.claims.free(self.resource, project=self.project, holder=self.holder)
        return f"Freed {self.resource}." if freed else f"{self.holder} no longer holds {self.resource}."


class CorrectMemory(Action):
    memory_id: str
    text: str

    async def run(self, bus: Bus) -> str:
        old = await bus.memory.get(self.memory_id)
        if self.text.strip() == old["content"].strip():
            return "Nothing was changed."
        new = await bus.memory.store(self.text, supersedes=self.memory_id, **self.options)
        return _with_warning(
            "Corrected.", "what looked like a secret was masked" if new.get("masked") else None
        )


class RetireMemory(Action):
    memory_id: str

    async def run(self, bus: Bus) -> str:
        await bus.memory.retire(self.memory_id, **self.options)
        return "Retired."


class DeleteMemory(Action):
    memory_id: str

    async def run(self, bus: Bus) -> str:
        await bus.memory.delete(self.memory_id, **self.options)
        return "Deleted."


_ACTIONS: dict[str, type[Action]] = {
    "answer": Answer,
    "post": Post,
    "reply": Reply,
    "mark_read": MarkRead,
    "add_work": AddWork,
    "change_work": ChangeWork,
    "retry_work": RetryWork,
    "cancel_work": CancelWork,
    "free_claim": FreeClaim,
    "correct_memory": CorrectMemory,
    "retire_memory": RetireMemory,
    "delete_memory": DeleteMemory,
}


async def perform(bus: Bus, name: str, body: bytes) -> str:
    if name not in _ACTIONS:
        raise NotFound("the console has no such action")
    try:
        action = _ACTIONS[name].model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = "must not be empty" if fault["type"] == "string_pattern_mismatch" else fault["msg"]
        raise InvalidArgument(reason, field=".".join(map(str, fault["loc"])) or None) from None
    return await action.run(bus)
