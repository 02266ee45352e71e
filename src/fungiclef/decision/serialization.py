"""The mapping between field names in the code and the keys of `.decision.json`."""

from typing import Any

from pydantic import ConfigDict, Field

from fungiclef.config.schema import StrictModel


class StoredModel(StrictModel):
    """A model that accepts both field names and stored keys, and always dumps the stored keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


def stored_as(key: str, **field_options: Any) -> Any:
    """Declare a field of a `StoredModel` that is stored under `key`. `field_options` go to `pydantic.Field`."""
    return Field(alias=key, **field_options)
