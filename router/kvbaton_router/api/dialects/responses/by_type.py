"""Validates an object as the class that its field `type` names."""

import functools
import operator
from typing import Any, get_args

from pydantic import PlainValidator

from kvbaton_router.api_types.fields import Fields, UnsupportedField


def by_type(*classes: type[Fields]) -> PlainValidator:
    """Each class lists its types in a Literal. An object without a type goes to the first.

    Pydantic's own tagged union would put the tag into the path of each error.
    """
    class_of = {
        name: each for each in classes for name in get_args(each.model_fields["type"].annotation)
    }

    def validate(data: Any) -> Fields:
        name = data.get("type") if isinstance(data, dict) else None
        if not isinstance(name, str):
            return classes[0].model_validate(data)
        if name not in class_of:
            raise UnsupportedField("type")
        return class_of[name].model_validate(data)

    return PlainValidator(validate, json_schema_input_type=functools.reduce(operator.or_, classes))
