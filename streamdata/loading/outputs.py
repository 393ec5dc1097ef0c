"""What a loader was asked to yield, as a flat list of columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamdata.errors import suggest
from streamdata.formats.fields import NAMED_FIELDS
from streamdata.imaging.transform import ImageTransform

Transform = Callable[[Any], Any]
Fields = str | Sequence[str] | Mapping[str, str]

COMPUTED_FIELDS = ("key", "index")
_MOST_VIEWS = 64  # As in `module.c`.


@dataclass(frozen=True)
class Column:
    field: str
    transform: Transform | None = None
    view: int = 0

    @property
    def kernel_transform(self) -> ImageTransform | None:
        """A subclass that overrides the call is a user's callable like any other."""
        transform = self.transform
        is_plain = isinstance(transform, ImageTransform) and type(transform).__call__ is ImageTransform.__call__
        return transform if is_plain else None  # type: ignore[return-value]

    @property
    def is_direct(self) -> bool:
        """Whether the kernel writes it straight into the batch."""
        return bool((transform := self.kernel_transform) and transform.then is None)

    @property
    def runs_python(self) -> bool:
        if transform := self.kernel_transform:
            return transform.then is not None or transform.augment is not None
        return self.transform is not None


class Outputs:
    def __init__(
        self,
        fields: Fields,
        image_transform: Transform | Sequence[Transform | None] | None,
        text_transform: Transform | None,
        *,
        allows_any_name: bool,
    ) -> None:
        self._names = list(fields) if isinstance(fields, Mapping) else None
        self._is_single = isinstance(fields, str)
        self._fields = (
            [fields] if isinstance(fields, str) else list(fields.values() if isinstance(fields, Mapping) else fields)
        )
        self._has_views = isinstance(image_transform, list | tuple)
        views: list[Any] = list(image_transform) if isinstance(image_transform, list | tuple) else [image_transform]
        if not self._fields or not 1 <= len(views) <= _MOST_VIEWS:
            raise ValueError(f"There must be at least one field, and from 1 to {_MOST_VIEWS} image transforms.")
        for transform in (*views, text_transform):
            if not (transform is None or callable(transform)):
                raise TypeError(f"A transform must be callable, and {transform!r} is not.")

        known = (*NAMED_FIELDS, *COMPUTED_FIELDS)
        self.columns: list[Column] = []
        for field in dict.fromkeys(self._fields):
            if not (field in known or field.startswith(".") or allows_any_name):
                raise ValueError(f"There is no field {field!r}. {suggest(field, known)} A member needs a dot: '.json'.")
            if field == "image":
                self.columns += [Column(field, transform, view) for view, transform in enumerate(views)]
            else:
                self.columns.append(Column(field, text_transform if field in ("text", "texts") else None))
        self.stored_fields = tuple(field for field in dict.fromkeys(self._fields) if field not in COMPUTED_FIELDS)
        self._places = [
            [at for at, column in enumerate(self.columns) if column.field == field] for field in self._fields
        ]

    def arrange(self, values: Sequence[Any]) -> Any:
        """A batch in the shape of `fields`. Views stand side by side in a tuple, and as a list in a dict."""
        groups = [[values[at] for at in places] for places in self._places]
        if self._names is None:
            flat = tuple(value for group in groups for value in group)
            return flat[0] if self._is_single and len(flat) == 1 else flat
        return {
            name: group if field == "image" and self._has_views else group[0]
            for name, field, group in zip(self._names, self._fields, groups)
        }

    def place_of(self, field: str) -> int | None:
        """Where a field is in a batch that is a tuple."""
        if self._names is not None or field not in self._fields:
            return None
        return sum(map(len, self._places[: self._fields.index(field)]))
