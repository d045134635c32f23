"""The base of the JSON files that Lamina writes and reads back. docs/files.md describes each."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from lamina.errors import FileError
from lamina.utils.files.json_text import read_json
from lamina.utils.files.text import MAX_TEXT_BYTES
from lamina.utils.files.writing import write_json

FORMAT: Final = 1

Label = Annotated[str, BeforeValidator(str)]  # It is only shown or compared, so a file may give any JSON value.


class StoredFile(BaseModel):
    """Unknown keys are kept, because a later version may add some without raising the format number."""

    model_config = ConfigDict(extra="allow")

    refusal: ClassVar[str]  # what the error says, after the path, of a file that fails validation

    format: Literal[1] = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path, MAX_TEXT_BYTES)
        if isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise FileError(f"{path} has format {content['format']}, from a later Lamina; upgrade to read it")
        # The defaults are for new objects. A key that a file lacks is validated as null.
        absent = {field.alias or name: None for name, field in cls.model_fields.items() if not field.is_required()}
        try:
            return cls.model_validate(absent | content)
        except ValidationError:
            raise cls.invalid(path) from None

    @classmethod
    def invalid(cls, path: Path) -> FileError:
        return FileError(f"{path} {cls.refusal}")

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    def save(self, path: Path) -> None:
        write_json(path, self.to_dict())
