"""A private JSON file of settings, which keeps secrets out of hosts' configs.

Every hook reads it as it starts, so it imports only the standard library.
"""

import json
import os
from collections.abc import Mapping

VARIABLE = "ACMI_SETTINGS_FILE"


def read(path: str) -> dict[str, str]:
    """Raises ValueError, with a message that quotes nothing from the file."""
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123 (pathlib is slow to import)
            settings = json.load(file)
    except OSError as error:
        raise ValueError(f"cannot read the settings file {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"the settings file {path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict) or not all(isinstance(value, str) for value in settings.values()):
        raise ValueError(f'the settings file {path} should hold strings, as in {{"ACMI_TOKEN": "..."}}')
    return settings


def named_by(environment: Mapping[str, str], path: str | None = None) -> dict[str, str]:
    """These win over `environment`, as a host's entry wins over the shell that started the host."""
    path = path or environment.get(VARIABLE, "").strip()
    return read(path) if path else {}
