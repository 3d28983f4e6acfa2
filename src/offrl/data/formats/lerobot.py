"""LeRobot's folders, versions 2 and 3, whose Parquet tables have a row per frame."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from offrl.data.dataset import Dataset
from offrl.data.formats.keys import OPTIONS, Declared
from offrl.runtime.errors import OffrlError, invalid_values, printable
from offrl.runtime.files import read_json

INFO = Path("meta", "info.json")
COLUMNS = {"reward": "next.reward", "terminal": "next.done", "timeout": "next.truncated"}


class _Feature(BaseModel):
    dtype: str
    shape: tuple[int, ...] = ()


class _Info(BaseModel):
    features: dict[str, _Feature]
    total_frames: int
    total_tasks: int = 1


def read(folder: Path, declared: Declared) -> Dataset:
    try:
        info = _Info.model_validate(read_json(folder / INFO))
    except ValidationError as error:
        problem = invalid_values("key", error, _Info.model_fields)
        raise OffrlError(f"{INFO} is not that of LeRobot 2 or 3. {str(problem)[:300]}") from None
    observed = {k: x for k, x in info.features.items() if k.startswith("observation.")}
    images = [k for k, x in observed.items() if x.dtype in ("image", "video") or len(x.shape) > 1]
    tasks = ["task_index"] * (info.total_tasks > 1)
    options = {
        "observations": [*(key for key in observed if key not in images), *tasks],
        "actions": [key for key in info.features if key.partition(".")[0] == "action"],
        **{option: key for option, key in COLUMNS.items() if key in info.features},
        "episode": "episode_index",
        "time": "frame_index",
    }
    if images == list(observed) and "observations" not in declared.keys:
        raise OffrlError("it observes only through cameras, and offrl reads only state columns.")
    declared.require_no_keys("LeRobot's layout", but=OPTIONS.values())
    options |= {k: declared.keys[part] for k, part in OPTIONS.items() if part in declared.keys}
    named = declared.categories
    named = named.split(",") if isinstance(named, str) else named
    categories = [*named, *(key for key in tasks if "observations" not in declared.keys)]
    files = sorted((folder / "data").glob("*/[!._]*.parquet"))
    if not files:
        raise OffrlError("it has no Parquet files under data. The copy may be incomplete.")
    from offrl.data.tables.reading import read_tables  # not above, since Polars is slow to load

    data, _ = read_tables(
        files,
        folder.resolve().name,
        options | {"discrete": declared.discrete, "categories": categories},
    )
    if data.steps != info.total_frames:
        raise OffrlError(
            f"{INFO} counts {info.total_frames:,} frames but {data.steps:,} are stored. The copy "
            "may be incomplete."
        )
    left_out = [f"These images were left out: {printable(', '.join(images))}."] * bool(images)
    return replace(data, notes=(*data.notes, *left_out))
