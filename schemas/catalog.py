"""Every event and view, and their JSON Schemas. `python -m acmi_bus.schemas.catalog` rewrites the files."""

import json
from pathlib import Path
from typing import Any, is_typeddict

from pydantic import TypeAdapter

from acmi_bus.schemas import coordination, events, memory, people, search, views
from acmi_bus.schemas.events import EVENT_TYPES

__all__ = ["EVENT_TYPES", "FOLDER", "json_schemas"]

MODULES = (events, views, coordination, memory, people, search)
FOLDER = Path(__file__).parent / "json"


def json_schemas() -> dict[str, str]:
    """The text of each schema file, by its name."""
    models: dict[str, Any] = {f"event.{e.event_type}.v{e.event_version}": e for e in EVENT_TYPES.values()}
    for module in MODULES:
        for view in vars(module).values():
            if is_typeddict(view) and view.__module__ == module.__name__:
                models[f"view.{view.__name__}"] = view
    return {
        f"{name}.json": json.dumps(TypeAdapter(model).json_schema(), indent=1) + "\n"
        for name, model in models.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for outdated in FOLDER.glob("*.json"):
        outdated.unlink()
    for file_name, text in json_schemas().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")
