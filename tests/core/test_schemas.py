import jsonschema
from pydantic import TypeAdapter
from pydantic_core import from_json

from acmi_bus.schemas import catalog, views


def test_the_exported_schemas_are_current():
    on_disk = {path.name: path.read_text(encoding="utf-8") for path in catalog.FOLDER.glob("*.json")}
    assert on_disk == catalog.json_schemas(), "run: python -m acmi_bus.schemas.catalog"


async def test_what_the_log_and_the_views_hold_matches_the_exported_schemas(bus):
    await bus.sessions.bootstrap("coder")
    await bus.sessions.spawn("coder", session_id="s1")
    await bus.work.create("login", {"title": "Login"}, signals={"status": "open"})
    posted = await bus.timeline.append(
        "work:login", source="pm", summary="@coder go", ts=1.5, session_id="s1"
    )
    mail = await bus.inbox("coder").read()
    chain = await bus.chains.get(posted.event["correlationId"])
    TypeAdapter(views.EntityView).validate_python(await bus.entities.get("work:login"), strict=True)
    TypeAdapter(views.InboxEvent).validate_python(mail.messages[0].event, strict=True)
    TypeAdapter(views.ChainEvent).validate_python(chain.rows[0], strict=True)
    TypeAdapter(views.Status).validate_python(await bus.log.status(), strict=True)
    await mail.messages[0].ack()
    await bus.profile.delete("work:login")

    entries = (await bus.log.read()).entries
    assert len({entry.type for entry in entries}) >= 9
    for entry in entries:
        schema = (catalog.FOLDER / f"event.{entry.type}.v{entry.version}.json").read_bytes()
        jsonschema.validate(entry.data, from_json(schema))
