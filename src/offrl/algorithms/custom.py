"""Settings that take a user's own function. Files hold only its label, which runs no code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import PlainSerializer, PlainValidator

from offrl.runs.code_hash import code_hash
from offrl.runtime.errors import OffrlError

PREFIX = "custom:"


@dataclass(frozen=True)
class Custom:
    label: str
    """Its name and a hash of its code, so that a changed function cannot resume an old run."""
    function: Callable[..., Any] | None = field(default=None, hash=False)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Custom":
        name = getattr(function, "__name__", type(function).__name__)
        return cls(f"{PREFIX}{name}:{code_hash(function)}", function)

    def __call__(self, *arguments: Any) -> Any:
        if self.function is None:
            raise OffrlError(
                f"{self.label} is a function of your own, which no file holds. Pass it again from "
                "Python: in `settings` to train, or in `functions` to load_policy."
            )
        return self.function(*arguments)

    def __str__(self) -> str:
        return self.label


def named_or_custom(check_name: Callable[[str], str]) -> tuple[PlainValidator, PlainSerializer]:
    """The annotations of a setting that is a name, which `check_name` accepts, or a function."""

    def validate(value: Any) -> str | Custom:
        if isinstance(value, Custom):
            return value
        if callable(value):
            return Custom.of(value)
        return Custom(value) if str(value).startswith(PREFIX) else check_name(str(value))

    return PlainValidator(validate), PlainSerializer(str)
