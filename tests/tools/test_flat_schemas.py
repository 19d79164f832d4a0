import pytest

from acmi_bus.mcp_server.toolsets import TOOLSETS

TOOLS = {tool.name: tool for tools in TOOLSETS.values() for tool in tools}


def flattened(schema):
    first_choice = schema.get("anyOf", [{}])[0] | schema
    flat = {name: first_choice[name] for name in ("type", "description", "enum") if name in first_choice}
    return flat | {"items": flattened(first_choice["items"])} if "items" in first_choice else flat


@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_advertises_the_types_that_it_validates(name):
    arguments = TOOLS[name].arguments
    validated, advertised = arguments._adapter.json_schema(), arguments.schema
    assert advertised.get("required") == validated.get("required")
    assert {
        field: {part: value for part, value in schema.items() if part != "default"}
        for field, schema in advertised["properties"].items()
    } == {field: flattened(schema) for field, schema in validated["properties"].items()}
