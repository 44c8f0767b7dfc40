"""Sending functions and results between processes."""

import io
import marshal
from types import CodeType
from typing import Any


def packed(value: Any, what: str) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if type(part).__name__ == "DTensor":
                raise TypeError("a DTensor is useless outside its ranks")
            if isinstance(part, CodeType):  # cloudpickle would drop the file that tracebacks name
                return marshal.loads, (marshal.dumps(part),)
            return super().reducer_override(part)

    data = io.BytesIO()
    try:
        Pickler(data).dump(value)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent between processes: {error}. Make locks, files and generators "
            "inside the function, and return plain tensors, such as .full_tensor() or .to_local()."
        ) from None
    return data.getvalue()
