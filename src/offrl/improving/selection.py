"""selection.json: what a run of `offrl improve` was asked, and how its candidates stand."""

from pydantic import BaseModel, ValidationError

from offrl.improving.choosing import Merit
from offrl.runs.folder import RunFolder
from offrl.runs.records import Record, differences
from offrl.runtime.errors import OffrlError
from offrl.runtime.files import read_json, require_known_format, stamped, write_json


class Standing(BaseModel):
    name: str
    algorithm: str
    about: str
    steps: int
    merit: Merit | None
    dropped: str | None


class Selection(BaseModel):
    asked: Record
    cores: int
    """When it began, so that the plan stays the same on another machine."""
    merits: dict[str, Merit] = {}
    leaders: list[str] = []
    """The first round's order, so that the second stays the same after a stop."""
    candidates: list[Standing] = []
    """From cautious to bold, once one is chosen."""
    chosen: str = ""
    why: str = ""

    @classmethod
    def read(cls, folder: RunFolder) -> "Selection":
        require_known_format(stored := read_json(folder.selection_file), folder.selection_file)
        try:
            return cls.model_validate(stored)
        except ValidationError:
            raise OffrlError(f"{folder.selection_file} is damaged, or not offrl's.") from None

    @classmethod
    def resumed(cls, folder: RunFolder, asked: Record, cores: int) -> "Selection":
        """The folder's own, or a new one if it is empty. Any other content is refused."""
        if not folder.selection_file.exists():
            folder.require_empty(folder.selection_file)
            return cls(asked=asked, cores=cores)
        stored = cls.read(folder)
        if changes := differences(stored.asked, asked):
            raise OffrlError(
                f"{folder.path} holds another run: {'; '.join(changes.values())}. Nothing was "
                "changed. Choose another folder, or delete this one."
            )
        return stored

    def write(self, folder: RunFolder) -> None:
        write_json(folder.selection_file, stamped(self.model_dump(mode="json")))
