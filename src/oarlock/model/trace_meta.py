"""Where a job keeps the trace that it belongs to: as propagation headers, in its meta."""

from collections.abc import Mapping

import msgspec

from oarlock.model.records import Spec


class _Meta(msgspec.Struct):
    trace: dict[str, str] | None = None


_read = msgspec.json.Decoder(_Meta).decode


def trace_of(meta: str | None) -> dict[str, str] | None:
    try:
        return _read(meta).trace if meta and '"trace"' in meta else None
    except msgspec.DecodeError:
        return None


def with_trace(spec: Spec, headers: Mapping[str, str] | None) -> Spec:
    return spec.with_meta(trace=headers) if headers else spec
