"""Libraries that only an extra installs."""

from importlib import import_module
from typing import Any

from hmstunet.errors import InputError


def install_command(extra: str) -> str:
    return f"pip install -e '.[{extra}]' in hmstunet's folder"


def import_extra(module: str, extra: str, what: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{what} needs the `{extra}` extra: {install_command(extra)}") from None
